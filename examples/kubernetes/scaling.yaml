# Not run on a cluster. Needs KEDA, and a Prometheus that reads the gateway's /metrics with an admin's key.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: speechfleet-worker
spec:
  scaleTargetRef: { name: speechfleet-worker }
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 15
  cooldownPeriod: 600
  # While the metrics are missing, one worker runs. KEDA would otherwise take them for zero, and start none.
  fallback: { failureThreshold: 3, replicas: 1 }
  triggers:
    # A worker for each five minutes of waiting work. Every gateway gives the whole fleet's figures, hence `max`.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(max by (unit) (speechfleet_queue_device_seconds))
        threshold: "300"
        ignoreNullValues: "false"
    # Keep the last worker while any job is running, even if the queues are empty.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: clamp_max(max(speechfleet_unit_jobs_open), 1)
        threshold: "1"
        ignoreNullValues: "false"
