"""From IR to running code: the loader, the step executor, the thread pool and the call entry."""
