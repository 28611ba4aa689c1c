# For KubeRay 1.6 or later. Build the Dockerfile (with GPU=1 for the workers), push the images, and
# name them below. Clients call the Service tenserve-head-svc, on ports 8500 and 8501.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tenserve
spec:
  serveConfigV2: |
    # KubeRay's health checks call Serve's proxy, which is ready only once it has a route.
    # Clients use neither.
    applications:
      - name: tenserve
        import_path: deployments.app:build
        route_prefix: /unused
        args:
          host: 0.0.0.0
          wait_for_models: true  # In an upgrade, traffic moves only when the new cluster serves.
          models:
            - name: my_model
              base_path: s3://my-bucket/models/my_model
              replicas: {min: 1, max: 4}
              resources: {gpus: 0.5}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # Ray does not start without a token.
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {}
      # KubeRay points this at one cluster's head. A Service of our own would select both in an upgrade.
      headService:
        spec:
          ports:
            - {name: grpc, port: 8500}
            - {name: rest, port: 8501}
      template:
        spec:
          containers:
            - name: ray
              image: registry.example/tenserve:cpu
              resources: {limits: {cpu: 2, memory: 6Gi}}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: registry.example/tenserve:gpu
                resources: {limits: {cpu: 4, memory: 14Gi, nvidia.com/gpu: 1}}
                # The default probe needs wget, which the image lacks.
                readinessProbe:
                  httpGet: {path: /api/healthz, port: 52365}
