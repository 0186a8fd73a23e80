"""Translation of manifest files, for `gpufrac translate`."""
