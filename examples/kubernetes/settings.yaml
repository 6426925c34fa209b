# These manifests have not been run on a cluster. docs/deploying.md says what they need.
apiVersion: v1
kind: ConfigMap
metadata:
  name: speechfleet
data:
  SPEECHFLEET_STORAGE_URL: s3://bucket/speechfleet
  SPEECHFLEET_LOG_FORMAT: json
  # The key with which Prometheus reads /metrics. Each key's secret is in the Secret, as SPEECHFLEET_GATEWAY__KEYS__<NAME>__KEY.
  SPEECHFLEET_GATEWAY__KEYS__PROMETHEUS__ADMIN: "true"
