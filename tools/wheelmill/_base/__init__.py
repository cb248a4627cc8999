"""What every stage stands on: errors, files, programs, git, HTTP, the cache and progress."""
