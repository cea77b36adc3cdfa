#!/bin/sh
# Prints the name of a FASTA file, and the share of G and C among its bases.
awk '!/^>/ { all += length; gc += gsub(/[GC]/, "") } END { printf "%s %.0f%%\n", FILENAME, 100 * gc / all }' "$1"
