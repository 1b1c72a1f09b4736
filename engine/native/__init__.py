"""The compiled kernels: `loader` opens the libraries and `ops` calls them."""
