project:
  type: website
  output-dir: _site
  render: [index.ipynb, guides/*.ipynb, api/*.ipynb, performance.ipynb, limits.ipynb, contributing.ipynb]

format:
  html:
    theme: {light: cosmo, dark: darkly}
    toc: true
    code-overflow: wrap

website:
  title: fastai_mpt
  search: true
  sidebar:
    style: floating
    contents:
      - index.ipynb
      - section: Guides
        contents: guides/*.ipynb
      - section: Reference
        contents:
          - api/learner.ipynb
          - api/report.ipynb
          - api/compare.ipynb
          - api/shapes.ipynb
          - api/numerics.ipynb
          - api/batch_size.ipynb
          - api/doctor.ipynb
      - performance.ipynb
      - limits.ipynb
      - contributing.ipynb
