title: normlib
author: The normlib authors
copyright: "2026"
only_build_toc_files: true
exclude_patterns: [_build, ".*", "**.ipynb_checkpoints"]

execute:
  execute_notebooks: cache
  run_in_temp: true
  timeout: 300
  stderr_output: warn

parse:
  myst_enable_extensions: [dollarmath]

bibtex_bibfiles: [chapters/references.bib]

sphinx:
  extra_extensions:
    - sphinx.ext.autodoc
    - sphinx.ext.napoleon
    - sphinx-mathjax-offline
    - normlib.lab._book
  recursive_update: true
  config:
    autodoc_typehints: none
    autodoc_inherit_docstrings: false
    autodoc_preserve_defaults: true
    napoleon_use_ivar: true
    myst_heading_anchors: 3
    nb_execution_raise_on_error: true
    nb_execution_show_tb: true
    nb_merge_streams: true
    html_static_path: [chapters/_static]
    html_css_files: [book.css]
    html_js_files: [self-test.js]
    html_context:
      default_mode: auto
    html_theme_options:
      navbar_persistent: []  # the sidebar has the search field already
