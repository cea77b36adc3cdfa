#!/bin/sh
# grow.sh RATE DAYS: lets 100 cells grow. Writes each day's count to curve.txt, and prints the last.
awk -v rate="$1" -v days="$2" 'BEGIN {
    for (day = 1; day <= days; day++) print day, int(100 * (1 + rate) ^ day) >"curve.txt"
    print int(100 * (1 + rate) ^ days)
}'
