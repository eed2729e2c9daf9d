"""Planning that backends share: which nodes run as one kernel, and where tensors lie in memory."""
