# Prometheus alert rules for Lina. docs/runbook.md has the action for each cause.
groups:
  - name: lina
    rules:
      - alert: LinaMessagesWait
        expr: lina_spool_oldest_age_seconds > 300
        labels: { severity: critical }
        annotations:
          summary: "Messages for {{ $labels.queue }} have been in the spool for over 5 minutes. Run lina status for the cause."
      - alert: LinaSpoolFillsUp
        expr: lina_spool_bytes / lina_spool_max_bytes > 0.8 and lina_spool_waiting > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The spool of {{ $labels.queue }} is over 80% full. Sends fail at 100%."
      - alert: LinaStalled
        expr: lina_stalled > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }}: {{ $labels.activity }} has stalled ({{ $labels.reason }})."
      - alert: LinaKeyBlocked
        expr: lina_blocked_keys{reason="attempts_spent"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A message in {{ $labels.queue }} has used all its attempts, and blocks later messages with the same key."
      - alert: LinaDeadLetters
        expr: increase(lina_dead_letters_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} has new dead letters. Run lina dead list for the reasons."
      - alert: LinaMessagesParked
        expr: lina_spool_parked > 0
        labels: { severity: warning }
        annotations:
          summary: "Messages for {{ $labels.queue }} are parked as undeliverable. Run lina dead list for the reasons."
      - alert: LinaMessagesLost
        expr: increase(lina_damaged_total[15m]) > 0 or delta(lina_spool_dropped[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "Messages for {{ $labels.queue }} were damaged on disk, or dropped because the spool reached max_spool."
