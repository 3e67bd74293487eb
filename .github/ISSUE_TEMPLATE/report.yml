name: Report
description: A fault, a fit that is slower than it should be, or the figures from your GPU
body:
  - type: textarea
    id: what
    attributes:
      label: What happened, and what did you expect?
      description: Give the code, and the whole message if there was one. Say whether the same happens without `to_mpt()`.
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of doctor()
      description: Run `doctor()` in your notebook, or `python -m fastai_mpt doctor` in a shell.
      render: text
    validations:
      required: true
  - type: textarea
    id: plan
    attributes:
      label: The plan
      description: After the fit, run `print(learn.mpt.plan)`. For a question about speed, add `print(learn.mpt_report())`.
      render: text
  - type: textarea
    id: gpu-check
    attributes:
      label: gpu-check.txt
      description: If you ran `make gpu-check`, drop the file that it wrote here.
