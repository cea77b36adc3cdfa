#!/usr/bin/env python3
"""A service with one process for each call. It needs Debian's ncbi-blast+."""

import json
import os
import subprocess
import sys

call = json.load(sys.stdin)
options = ["-evalue", str(call["evalue"]), "-searchsp", str(call["search_space"]), "-max_target_seqs", "1000000"]
files = ["-query", call["query"], "-db", "db", "-out", os.path.abspath("hits.tsv")]
subprocess.run(["blastp", "-outfmt", "6", *options, *files], cwd=call["database"], check=True)
with open("hits.tsv") as hits:
    print(json.dumps({"hits": "hits.tsv", "count": sum(1 for _ in hits)}))
