#!/bin/sh
# Searches proteins against the globins with the service blastp of site.toml, and prints the merged hits. Both the queries and
# the database are partitioned, and each call searches one piece of the first against one part of the second.
# Needs Debian's ncbi-blast+ and emboss-test.
# Usage: blast.sh QUERIES
set -eu

globins=/usr/share/EMBOSS/test/data/hmm/globins630.fa
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

awk -v work="$work" '/^>/ { part = sequences++ % 3 } { print >(work "/" part ".fa") }' "$globins"
for part in 0 1 2; do
    makeblastdb -in "$work/$part.fa" -title globins -dbtype prot -out "$work/$part/db" >/dev/null
    space data put --overwrite "globins-$part" "$work/$part" >&2
done

# BLAST would work out each part's e-values from that part's own size.
space call blastp --split-fasta "$1:20" 'query={}' --param database=data:globins-0,data:globins-1,data:globins-2 \
    search_space=10000000 --into "$work/results" >&2
sort -k1,1 -k12,12gr -k2,2 "$work"/results/*/hits.tsv
