groups:
  - name: tenserve
    rules:
      - alert: ModelNotServing
        expr: tenserve_available_versions == 0
        for: 5m
        annotations: {summary: "{{ $labels.model_name }} has no version available"}
      - alert: VersionCannotLoad
        expr: tenserve_failed_versions > 0
        for: 15m
        annotations: {summary: "A wanted version of {{ $labels.model_name }} cannot load; see `tenserve status`"}
      - alert: ManyFailedRequests
        expr: >-
          sum by(model_name)(rate(:tensorflow:serving:request_count{status!="OK"}[5m]))
          / sum by(model_name)(rate(:tensorflow:serving:request_count[5m])) > 0.05
        for: 5m
        annotations: {summary: "Over 5% of the requests to {{ $labels.model_name }} fail"}
      - alert: StorageNotListed
        expr: tenserve_storage_staleness_seconds > 300
        annotations: {summary: "The base path of {{ $labels.model_name }} cannot be listed"}
      - alert: ConfigRejected
        expr: increase(tenserve_rejected_reloads_total[10m]) > 0
        annotations: {summary: "A config change was refused"}
      - alert: VersionRejected
        expr: time() - tenserve_rollout_event_time_seconds{event="rejected"} < 3600
        annotations: {summary: "A new version of {{ $labels.model_name }} was rejected; see `tenserve history`"}
      - alert: ModelRolledBack
        expr: time() - tenserve_rollout_event_time_seconds{event="rolled_back"} < 3600
        annotations: {summary: "{{ $labels.model_name }} was rolled back"}
      - alert: VersionPromoted
        expr: time() - tenserve_rollout_event_time_seconds{event="promoted"} < 600
        labels: {severity: info}
        annotations: {summary: "A new version of {{ $labels.model_name }} was promoted"}
      - alert: RolloutWaiting
        expr: time() - tenserve_rollout_stage_start_seconds > 3600
        annotations: {summary: "The rollout of {{ $labels.model_name }} has been in one stage for an hour"}
      - alert: RunsStuck
        expr: tenserve_stuck_runs > 0
        for: 2m
        annotations: {summary: "{{ $labels.model_name }} has runs that do not end"}
      - alert: GpuNotUsed
        expr: tenserve_gpu_fallback > 0
        annotations: {summary: "{{ $labels.model_name }} runs on the CPU beside a GPU"}
