format: jb-book
root: chapters/index
parts:
  - caption: One token's vector
    chapters:
      - file: chapters/01-batch-norm
      - file: chapters/02-layer-norm
      - file: chapters/03-rms-norm
      - file: chapters/04-partial-rms-norm
  - caption: Gradients
    chapters:
      - file: chapters/05-pre-post-norm
      - file: chapters/06-backward
      - file: chapters/07-invariances
  - caption: Training
    chapters:
      - file: chapters/08-training
      - file: chapters/09-recurrent
      - file: chapters/10-depth
  - caption: Practice
    chapters:
      - file: chapters/11-precision
      - file: chapters/12-speed
      - file: chapters/13-real-models
      - file: chapters/14-porting
      - file: chapters/15-diagnosis
  - caption: Reference
    chapters:
      - file: chapters/reference/running
      - file: chapters/reference/formulas
      - file: chapters/reference/claims
      - file: chapters/reference/api
      - file: chapters/reference/accuracy
      - file: chapters/reference/pytorch
      - file: chapters/reference/speed
      - file: chapters/reference/conventions
      - file: chapters/reference/experiments
      - file: chapters/reference/bibliography
      - file: chapters/reference/development
