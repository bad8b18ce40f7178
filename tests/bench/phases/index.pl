# Indexing, ranking and rewriting words in turns, with sleeps between them.
#
# SPDX-License-Identifier: GPL-2.0-or-later

open(my $file, '<', $ARGV[0]) or die "$ARGV[0]: $!";
my @lines = <$file>;
my %places;
for my $number (0 .. $#lines) {
    push @{ $places{$_} }, $number for split ' ', $lines[$number];
}
select(undef, undef, undef, 0.3);
my @ranked = sort { @{ $places{$b} } <=> @{ $places{$a} } or $a cmp $b } keys %places;
my %ranks = map { $ranked[$_] => $_ } 0 .. $#ranked;
select(undef, undef, undef, 0.3);
s/(\S+)/$ranks{$1}/g for @lines;
select(undef, undef, undef, 0.3);
print unpack('%32C*', join '', sort @lines), "\n";
