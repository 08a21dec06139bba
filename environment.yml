# The environment of `make lab`, at the versions in constraints.txt. From the checkout:
#   micromamba create -f environment.yml     (or: conda env create)
name: sb3buf
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - gymnasium=1.2.2
  - ipywidgets=8.1.9
  - lazy-loader=0.6
  - lz4=4.4.5
  - matplotlib-base=3.11.2
  - nbval=0.11.0
  - numpy=2.4.6
  - pillow=11.3.0
  - psutil=7.2.2
  - pytorch=2.13.0
  - tabulate=0.10.0
  - pip
  - pip: # what conda-forge lacks, or lacks at the pinned version
      - -c constraints.txt
      - -e .[all]
