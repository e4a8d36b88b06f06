#!/bin/sh
# Four corpora from Debian's documentation packages, for tools/benchmark_steering.py: make_debian_corpora.sh FOLDER
set -eu
mkdir -p "$1"
output=$(cd "$1" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
apt-get download -qq debian-policy git-doc perl-doc postgresql-doc-15
for package in *.deb; do dpkg-deb -x "$package" .; done

# Indentation and markup would give a text away, so they go.
plain() { sed -E 's/<[^>]*>//g; s/^[[:space:]]+//; s/[[:space:]]+/ /g; /^[-=~*+| ]+$/d' | cat -s; }
zcat usr/share/doc/debian-policy/policy.txt.gz | plain > "$output/policy.txt"
cat usr/share/doc/git-doc/git-[a-l]*.txt | plain > "$output/git.txt"
cat usr/share/perl/*.*.*/pod/perl[f-o]*.pod | sed -E 's/[A-Z]<([^>]*)>/\1/g; /^=/d' | plain > "$output/perl.txt"
cat usr/share/doc/postgresql-doc-15/html/sql-[a-c]*.html | tr '\n' '\r' | sed 's/<[^>]*>//g' | tr '\r' '\n' | plain \
    > "$output/postgres.txt"
