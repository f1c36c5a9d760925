# `serve run examples/serve.yaml`, or `serve deploy`, on the head of a cluster that has Millpond.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # Serve's own default is every interface
  port: 8000
applications:
  - name: millpond
    import_path: millpond_serve.app:build
    args:  # any setting, in lower case and without MILLPOND_
      hourly_usd: 2.49
      allowed_models: [HuggingFaceTB/*, Qwen/*]
