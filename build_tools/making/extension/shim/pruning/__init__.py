"""Taking out of a preprocessed file what it cannot use of torch's and Python's headers, which is most of its cost."""
