"""What the operating system gives this process, and the settings that we change in it."""
