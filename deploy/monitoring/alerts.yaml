# For Prometheus's rule_files, or as the spec of a PrometheusRule.
# A fleet is the replicas that share a job and, if they have one, a namespace.
# The limits on latency are examples: put your own objectives in their place.
groups:
  - name: disagg-service
    rules:
      - alert: DisaggNoProxyReady
        # Also for the first hour after every replica has vanished.
        expr: |
          group by (job, namespace) (last_over_time(disagg_ready[1h]))
          unless max by (job, namespace) (disagg_ready) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} can serve
          description: A role has too few healthy workers, or the proxies are down. See /cluster_info.
      - alert: DisaggProxyDown
        expr: up == 0 and on (job, instance) last_over_time(disagg_build_info[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The proxy {{ $labels.instance }} cannot be scraped
          description: It is down, or it has API keys and the scrape has none of them.
      - alert: DisaggErrors
        # The second clause keeps a quiet fleet's single error from paging anyone.
        expr: |
          sum by (job, namespace) (rate(disagg_requests_total{route!="relayed",status=~"5.."}[5m]))
            / sum by (job, namespace) (rate(disagg_requests_total{route!="relayed"}[5m])) > 0.05
          and sum by (job, namespace) (increase(disagg_requests_total{route!="relayed",status=~"5.."}[5m])) > 3
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests end with a 5xx"
          description: These are what retries could not save. Look at the failed legs by worker.
      - alert: DisaggInternalErrors
        expr: sum by (job, namespace, instance) (increase(disagg_requests_total{outcome="internal_error"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A request failed inside the proxy {{ $labels.instance }}
          description: This is a bug. Its log has the traceback.
      - alert: DisaggSheddingLoad
        expr: |
          sum by (job, namespace) (rate(disagg_refusals_total{reason=~"queue_full|queue_timeout|buffers_full|too_many_open_files"}[5m]))
            / sum by (job, namespace) (rate(disagg_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are turned away with a 429"
          description: Add workers, or raise the proxy's limits if the workers have room.

  - name: disagg-shared-state
    rules:
      - alert: DisaggSharedStateAway
        # The average also catches a store that comes and goes.
        expr: count by (job, namespace) (avg_over_time(disagg_shared_state_up[5m]) < 0.8)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replicas of {{ $labels.job }} cannot use their Valkey or Redis server"
          description: They serve on with less capacity, and each keeps to its share of the quotas. /cluster_info says why.
      - alert: DisaggSharedRecordsSkipped
        expr: sum by (job, namespace) (rate(disagg_shared_state_skipped_records_total[5m])) > 0
        for: 15m  # longer than a rollout
        labels: {severity: warning}
        annotations:
          summary: Replicas of {{ $labels.job }} refuse records in their shared state
          description: They differ in admin_key, release or clock, or another program writes there. Their logs say which.

  - name: disagg-latency
    rules:
      - alert: DisaggLongQueue
        expr: histogram_quantile(0.95, sum by (job, namespace, le) (rate(disagg_queue_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p95 wait for a first worker is {{ $value | humanizeDuration }}
          description: If prompts wait for a context worker, add some. If for admission, see the generation load.
      - alert: DisaggSlowFirstToken
        expr: histogram_quantile(0.95, sum by (job, namespace, le) (rate(disagg_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p95 time to first token is {{ $value | humanizeDuration }}
          description: See which of queue, prefill and hand-off has grown.
      - alert: DisaggSlowTokens
        expr: histogram_quantile(0.95, sum by (job, namespace, le) (rate(disagg_inter_token_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p95 time between tokens is {{ $value | humanizeDuration }}
          description: The generation workers' batches are too large, or they compute too many prompts themselves.

  - name: disagg-workers
    rules:
      - alert: DisaggWorkerEjected
        expr: count by (job, namespace, role, worker) (disagg_worker_state{state="ejected"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} worker {{ $labels.worker }} is ejected by {{ $value }} replicas
          description: /cluster_info says why. If only some replicas have ejected it, suspect the network.
      - alert: DisaggWorkerNotJoining
        expr: count by (job, namespace, role, worker) (disagg_worker_state{state="joining"})
        for: 30m  # a large model is slow to load
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} worker {{ $labels.worker }} has been joining for 30 minutes
          description: It does not answer, or does not fit the fleet. /cluster_info says which.
      - alert: DisaggWorkerFailing
        expr: |
          sum by (job, namespace, role, worker) (rate(disagg_worker_legs_total{outcome=~"unreachable|lost|stalled|error"}[5m]))
            / sum by (job, namespace, role, worker) (rate(disagg_worker_legs_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} fails {{ $value | humanizePercentage }} of its {{ $labels.role }} legs"
          description: Retries may hide this from clients, but they repeat the work. Drain the worker.
      - alert: DisaggKvTransfersFailing
        expr: |
          sum by (job, namespace) (rate(disagg_worker_legs_total{outcome="kv_transfer"}[5m]))
            / sum by (job, namespace) (rate(disagg_worker_legs_total{role="generation"}[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of KV transfers fail"
          description: Check the fabric between the pools, and whether KV expires before it is collected.
      - alert: DisaggStreamsKeepMoving
        # One worker's death is a single burst, which has left the window before this fires.
        expr: sum by (job, namespace) (rate(disagg_resumed_streams_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Streams have been cut and resumed for 30 minutes
          description: Generation workers crash or stall, or are stopped before they have drained.
      - alert: DisaggRetriesDenied
        expr: sum by (job, namespace) (rate(disagg_denied_retries_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The retry budget is spent, or a client keeps sending a request that crashes workers
          description: Clients get errors that a retry would have hidden. Look at the retries by reason.

  - name: disagg-cache
    rules:
      - alert: DisaggKvEventsLost
        # Not for a worker that publishes none.
        expr: |
          min by (job, namespace, worker) (disagg_kv_events_live) == 0
          and max by (job, namespace, worker) (max_over_time(disagg_kv_events_live[1d])) == 1
          and max by (job, namespace, worker) (disagg_worker_up) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV events of {{ $labels.worker }} can no longer be read
          description: It still serves, but routing does not see what it evicts.
      - alert: DisaggKvEventGaps
        expr: max by (job, namespace, worker) (increase(disagg_kv_event_gaps_total[10m])) > 3
        for: 15m
        labels: {severity: info}
        annotations:
          summary: KV events of {{ $labels.worker }} keep being missed
          description: Its event buffer is too small, or something else reads from it.
      - alert: DisaggCacheHitsOverestimated
        # Not for workers that report no hits at all, as some do only if told to.
        expr: |
          (
            sum by (job, namespace, role) (rate(disagg_worker_predicted_tokens_total[15m]))
            - (sum by (job, namespace, role) (rate(disagg_worker_cached_tokens_total[15m])) > 0)
          ) / sum by (job, namespace, role) (rate(disagg_worker_prompt_tokens_total[15m])) > 0.25
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Routing wrongly thinks {{ $value | humanizePercentage }} of prompt tokens cached
          description: The {{ $labels.role }} workers evict more than it knows. Turn on their KV events.
