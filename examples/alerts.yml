# Prometheus rules. Every gateway reports the whole fleet, so the rules take `max` or `min` over gateways, not a sum.
groups:
  - name: speechfleet
    rules:
      - alert: SpeechfleetRedisDown
        expr: max(speechfleet_redis_up) == 0 or absent(speechfleet_redis_up)
        for: 1m
        annotations:
          summary: No gateway reaches Redis, or none answers. Run `speechfleet doctor`.
      - alert: SpeechfleetQueueUnserved
        expr: max by (unit) (speechfleet_queue_depth) > 0 and max by (unit) (speechfleet_unit_workers) == 0
        for: 2m
        annotations:
          summary: Jobs wait for {{ $labels.unit }}, and no worker serves it.
      - alert: SpeechfleetQueueSlow
        expr: max by (unit, priority) (speechfleet_queue_age_seconds{priority!="low"}) > 300
        for: 5m
        annotations:
          summary: A {{ $labels.priority }} job for {{ $labels.unit }} has waited over five minutes. Add a worker.
      - alert: SpeechfleetJobsFailing
        expr: >
          max by (unit) (rate(speechfleet_jobs_total{state="failed"}[15m]))
          > 0.1 * sum by (unit) (max by (unit, state) (rate(speechfleet_jobs_total[15m])))
        for: 10m
        annotations:
          summary: Over a tenth of the jobs for {{ $labels.unit }} fail. See `speechfleet jobs list --state failed`.
      - alert: SpeechfleetSwapping
        expr: sum by (unit) (max by (unit, reason) (increase(speechfleet_loads_total[15m]))) > 30
        annotations:
          summary: "{{ $labels.unit }} is loaded again and again. Give it more room, or a worker of its own."
      - alert: SpeechfleetRefusing
        expr: max by (unit) (increase(speechfleet_refusals_total[10m])) > 10
        annotations:
          summary: Admission is refusing jobs for {{ $labels.unit }}.
      - alert: SpeechfleetDeviceFailed
        expr: min by (worker) (speechfleet_worker_healthy) == 0
        for: 1m
        annotations:
          summary: "{{ $labels.worker }} has lost its device."
      - alert: SpeechfleetNoBeat
        expr: max(speechfleet_beat_up) == 0
        for: 5m
        annotations:
          summary: No beat is running, so idle units stay loaded.
