site_name: Ferrule
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core/src, plugins/ep-training/src, plugins/simt/src, plugins/ep-cpu/src, plugins/ep-cuda/src, plugins/quantize/src, plugins/standalone/src]
          options:
            show_root_heading: true
            show_if_no_docstring: true
            show_source: false
            heading_level: 3
            filters: ["!^_"]
nav:
  - index.md
  - Running models: [from-onnxruntime.md, cli.md, generation.md, quantization.md, providers.md, cpu.md, opencl.md, webgpu.md, cuda.md, engines.md, standalone.md, browser.md]
  - Training: [training.md, tasks.md, training-data.md, pytorch.md]
  - Extending: [writing-a-provider.md, writing-an-engine.md, architecture.md]
  - Reference: [api.md, operators.md, conformance.md, performance.md, limits.md]
