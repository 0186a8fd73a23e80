"""`make bench`: how fast and how small gpufrac is, each figure beside a baseline from the same run."""
