root: README
subtrees:
  - caption: Guides
    entries:
      - file: docs/guides/compare-checkpoints
      - file: docs/guides/watch-a-run
      - file: docs/guides/class-interference
      - file: docs/guides/wrong-labels
      - file: docs/guides/trace-an-answer
      - file: docs/guides/check-against-retraining
      - file: docs/guides/sharded-models
  - caption: Before you rely on it
    entries:
      - file: docs/install
      - file: docs/limits
      - file: docs/terms
  - caption: Topics
    entries:
      - file: docs/report
      - file: docs/data
      - file: docs/models
      - file: docs/checkpoints
      - file: docs/training
      - file: docs/gram
      - file: docs/influence
      - file: docs/gradient-index
      - file: docs/retraining
      - file: docs/experiments
      - file: docs/bounds
      - file: docs/distributional
      - file: docs/gpu
  - caption: Evidence
    entries:
      - file: docs/trust
      - file: docs/tracing
      - file: docs/reproductions
      - file: docs/scoreboard
      - file: docs/benchmarks
      - file: docs/sources
  - caption: API
    entries:
      - file: docs/api
      - file: docs/reference
  - caption: The project
    entries:
      - file: CHANGELOG
      - file: CONTRIBUTING
      - file: docs/architecture
      - file: docs/extending
