"""Discovery, loading and labelling of input images."""
