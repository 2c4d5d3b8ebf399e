# From the repository's root: micromamba create -f environment.yml
name: parakit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.11
  - pytorch >=2.11
  - anywidget >=0.9
  - cloudpickle >=3
  - fsspec >=2024.12
  - ipython >=8.18
  - ipywidgets >=8.1
  - lazy-loader >=0.4
  - matplotlib-base >=3.8
  - msgspec >=0.19
  - numpy >=1.26
  - pandas >=2.1
  - pillow >=10
  - psutil >=5.9.4
  - python-xxhash >=3.4.1
  - python-zlib-ng >=0.5
  - tqdm >=4.66
  - typer >=0.16
  # For the notebooks
  - jupyterlab >=4
  - peft
  - transformers >=5.17
  - pip
  - pip:
      - -e .
