# Put this after an attack's config: all of NeurIPS'17, and the 16 models of the paper's Table 1.
data:
  source: nips17
zoo:
  validation: paper_validation
  test: paper_test
