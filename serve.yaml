# serve run serve.yaml, or serve deploy serve.yaml. See docs/cluster.md.
proxy_location: Disabled
applications:
  - name: tenserve
    import_path: deployments.app:build
    route_prefix: null
    args:
      host: 0.0.0.0
      # Rollouts need the first. tenserve promote, rollback, label and split need both.
      # state_dir: s3://my-bucket/tenserve-state
      # admin_token_file: /etc/tenserve/admin-token
      models:
        - name: spiral
          base_path: demo://spiral
        # - name: my_model
        #   base_path: s3://my-bucket/models/my_model
        #   replicas: {min: 1, max: 4}
        #   resources: {gpus: 0.5}
