ignored:
  # Debian and Ubuntu drop a package's old versions, so a pinned one would break the build.
  - DL3008
  # The install commands are those of the docs, word for word, and each has a RUN of its own.
  - DL3013
  - DL3059
  # PIP_NO_CACHE_DIR is set, but as an ARG, which this rule does not see.
  - DL3042
