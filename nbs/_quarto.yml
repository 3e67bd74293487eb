project:
  type: website
  output-dir: _site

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
    collapse-level: 2
    contents:
      - index.ipynb
      - section: Guides
        contents: guides/*.ipynb
      - section: Reference
        contents:
          - learner.ipynb
          - ask/report.ipynb
          - ask/compare.ipynb
          - ask/shapes.ipynb
          - ask/numerics.ipynb
          - ask/batch_size.ipynb
          - ask/doctor.ipynb
      - performance.ipynb
      - limits.ipynb
      - contributing.ipynb
      - section: The code
        contents:
          - section: The step
            contents:
              - step/batch.ipynb
              - step/epoch.ipynb
              - step/listeners.ipynb
              - step/route.ipynb
              - step/run.ipynb
              - step/forward.ipynb
              - step/backward.ipynb
              - step/flags.ipynb
              - step/diagnosis.ipynb
              - step/retry.ipynb
              - step/attempt.ipynb
              - step/ending.ipynb
              - step/batch_state.ipynb
              - step/rollback.ipynb
              - step/faults.ipynb
              - step/culprits.ipynb
              - step/own_batch.ipynb
              - step/plans.ipynb
              - step/announcer.ipynb
              - step/state.ipynb
              - step/mixed_precision.ipynb
              - step/recovery.ipynb
          - section: The plan
            contents: [options.ipynb, plan.ipynb, choose.ipynb, computation.ipynb]
          - section: The comparison with fp32
            contents: shadow/*.ipynb
          - section: Callbacks
            contents: callback/*.ipynb
          - section: Speed
            contents: speed/*.ipynb
          - section: Memory
            contents: memory/*.ipynb
          - section: Analyses
            contents: [ask/sandbox.ipynb, ask/batches.ipynb, ask/measure.ipynb, ask/advice.ipynb, ask/probe.ipynb]
          - section: Joining fastai
            contents: [seam.ipynb, assembly.ipynb, checkpoint.ipynb, package.ipynb, command_line.ipynb, demo.ipynb]
          - section: Core
            contents: core/*.ipynb
