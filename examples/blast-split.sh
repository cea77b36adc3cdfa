#!/bin/sh
# Searches proteins against the globins in pieces of 20 queries, and prints the merged hits.
# Needs Debian's ncbi-blast+ on the takers, and emboss-test here for its sample data.
# Usage: blast-split.sh [QUERIES]
set -eu

globins=/usr/share/EMBOSS/test/data/hmm/globins630.fa

# The database is built by a job, and goes from there to the searches without coming here.
database=$(space submit --input "$globins" -- makeblastdb -in globins630.fa -dbtype prot -out db/globins)
space wait "$database"

space run --split-fasta "${1:-$globins}:20" --input "job:$database.1/db" \
    -- blastp -query {} -db db/globins -outfmt 6 -evalue 1e-50
