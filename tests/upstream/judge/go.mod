// Marks the root of the module. Each release has its own requirements: build with -modfile=1.37.mod.
module judge

go 1.26.0
