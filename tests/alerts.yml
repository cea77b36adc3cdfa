# For `promtool test rules`. Each rule fires for the space "bad", and none for "good".
rule_files: [../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="jobspace",space="bad"}', values: 0+0x60}
      - {series: 'jobspace_space_up{space="bad"}', values: 0+0x60}
      - {series: 'jobspace_jobs{space="bad",status="NEW"}', values: 9+0x60}
      - {series: 'jobspace_jobs{space="bad",status="SUBMITTED"}', values: 0+0x60}
      - {series: 'jobspace_attempts_total{space="bad",end="failed"}', values: 0+5x60}
      - {series: 'jobspace_attempts_total{space="bad",end="succeeded"}', values: 0+5x60}
      - {series: 'jobspace_lapsed_leases_total{space="bad"}', values: 0+2x60}
      - {series: 'jobspace_commit_seconds_bucket{space="bad",le="2.5"}', values: 0+9x60}
      - {series: 'jobspace_commit_seconds_bucket{space="bad",le="+Inf"}', values: 0+9x60}
      - {series: 'jobspace_takers{space="bad",state="set-aside"}', values: 1+0x60}
      - {series: 'jobspace_taker_written_timestamp_seconds{space="bad"}', values: 0+0x60}
      - {series: 'up{job="jobspace",space="good"}', values: 1+0x60}
      - {series: 'jobspace_space_up{space="good"}', values: 1+0x60}
      - {series: 'jobspace_jobs{space="good",status="NEW"}', values: 9+0x60}
      - {series: 'jobspace_jobs{space="good",status="SUBMITTED"}', values: 1+0x60}
      - {series: 'jobspace_attempts_total{space="good",end="failed"}', values: 0+1x60}
      - {series: 'jobspace_attempts_total{space="good",end="succeeded"}', values: 0+9x60}
      - {series: 'jobspace_lapsed_leases_total{space="good"}', values: 50+0x60}
      - {series: 'jobspace_commit_seconds_bucket{space="good",le="0.1"}', values: 0+9x60}
      - {series: 'jobspace_commit_seconds_bucket{space="good",le="+Inf"}', values: 0+9x60}
      - {series: 'jobspace_takers{space="good",state="set-aside"}', values: 0+0x60}
      - {series: 'jobspace_taker_written_timestamp_seconds{space="good"}', values: 0+60x60}
    promql_expr_test:
      - expr: count by (space) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples: [{labels: '{space="bad"}', value: 8}]
