groups:
  - name: preheat
    rules:
      - alert: PreheatHasNotLoaded
        expr: time() - preheat_last_success_timestamp_seconds{stage=~"load|replay"} > 26 * 3600
        labels: { severity: page }
        annotations: { summary: "{{ $labels.name }} has not loaded Redis for over 26 hours" }
      # Add a rule with `name="JOB"` for each job if there are several.
      - alert: PreheatMetricsAbsent
        expr: absent(preheat_last_success_timestamp_seconds{stage=~"load|replay"})
        for: 26h
        labels: { severity: page }
        annotations: { summary: "No job reports a completed load" }
      - alert: PreheatFailed
        expr: preheat_last_run_exit_code == 1
        labels: { severity: ticket }
        annotations: { summary: "preheat {{ $labels.command }} failed for {{ $labels.name }}" }
      - alert: PreheatNeedsALook
        expr: preheat_last_run_exit_code == 3
        labels: { severity: ticket }
        annotations: { summary: "preheat {{ $labels.command }} asks for a look at {{ $labels.name }}" }
      - alert: PreheatLogsStopped
        expr: time() - preheat_newest_event_timestamp_seconds > 2 * 86400
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.name }} has seen no new request for two days" }
      - alert: PreheatPlanMisses
        expr: preheat_cache_last_plan_coverage < 0.5 * preheat_cache_backtested_coverage
        labels: { severity: ticket }
        annotations: { summary: "The last plan for {{ $labels.cache }} covered under half of what is usual" }
