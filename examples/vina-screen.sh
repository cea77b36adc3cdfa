#!/bin/sh
# Docks three ligands against one receptor, and prints each one's best affinity.
# Needs Debian's autodock-vina on the takers, and here for its sample data. Writes into the current folder.
set -eu

data=/usr/share/doc/autodock-vina/test-data
zcat "$data/protein.pdbqt.gz" >protein.pdbqt
grep -v '^ligand' "$data/conf.txt" >box.txt
# The sample has one ligand, so its copies stand in for a library.
mkdir -p ligands
for name in a b c; do
    cp "$data/ligand.pdbqt" "ligands/$name.pdbqt"
done

space run --each-file 'ligands/*.pdbqt' --input protein.pdbqt --input box.txt \
    --output '{/.}-docked.pdbqt' --into docked --as '{/.}/{file}' \
    -- vina --config box.txt --ligand {} --out '{/.}-docked.pdbqt' --cpu 1 --seed 1 --max_evals 2000 >/dev/null

grep -m1 'VINA RESULT' docked/*/*-docked.pdbqt
