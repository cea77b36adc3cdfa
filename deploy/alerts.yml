# Example rules for Prometheus. docs/operating/monitoring.md describes the metrics.
groups:
  - name: jobspace
    rules:
      - alert: JobspaceServerDown
        expr: up{job="jobspace"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer"}
      - alert: JobspaceSpaceDown
        expr: jobspace_space_up == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.space }} hangs or cannot write to its store; see the server's log"}
      - alert: JobspaceJobsWaitInVain
        expr: jobspace_jobs{status="NEW"} > 0 and ignoring (status) jobspace_jobs{status="SUBMITTED"} == 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Jobs are queued in {{ $labels.space }} and no taker has any; `space why` tells the reason"}
      - alert: JobspaceManyFailures
        expr: |
          sum by (space) (rate(jobspace_attempts_total{end=~"failed|site-failed"}[15m]))
            > 0.25 * sum by (space) (rate(jobspace_attempts_total[15m]))
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Over a quarter of the attempts in {{ $labels.space }} fail"}
      - alert: JobspaceLeasesLapse
        expr: increase(jobspace_lapsed_leases_total[15m]) > 10
        labels: {severity: warning}
        annotations: {summary: "Takers of {{ $labels.space }} die or lose their connection"}
      - alert: JobspaceSlowCommits
        expr: histogram_quantile(0.99, rate(jobspace_commit_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The disk or the database of {{ $labels.space }} is slow"}
      - alert: JobspaceTakerSetAside
        expr: jobspace_takers{state="set-aside"} > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A taker of {{ $labels.space }} gets no jobs; `space takers` tells the reason"}
      - alert: JobspaceTakerGone
        expr: time() - jobspace_taker_written_timestamp_seconds > 120 or jobspace_taker_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.taker }} has ended, or cannot reach the server"}
