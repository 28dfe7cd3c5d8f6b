# Alert rules for waspy-proxy. After a change, run `promtool test rules alerts.test.yml`.
# The first rule expects the scrape job to be named waspy-proxy.
groups:
  - name: waspy-proxy
    rules:
      - alert: WaspyProxyDown
        expr: up{job="waspy-proxy"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The proxy at {{ $labels.instance }} does not respond"
          description: Read the proxy's log, and check that Prometheus can reach admin_listen.

      # An idle proxy does not probe, so without recent attempts an outage is old news.
      - alert: WaspyDown
        expr: |
          max by (account) (waspy_proxy_outage) == 1
          and sum by (account) (rate(waspy_proxy_upstream_duration_seconds_count[5m])) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Waspy is down, and the queue of account {{ $labels.account }} is paused"
          description: Check Waspy and the network. The queue resumes by itself.

      # Each one matters, so the second half catches a series whose very first sample is not zero.
      - alert: WaspyRequestsInDoubt
        expr: |
          sum by (account, caller) (
            increase(waspy_proxy_requests_total{result="unknown"}[10m]) > 0
            or (waspy_proxy_requests_total{result="unknown"} > 0 unless waspy_proxy_requests_total offset 10m)
          )
        labels: { severity: warning }
        annotations:
          summary: "Waspy may or may not have acted on requests from {{ $labels.caller }}"
          description: Find them in the log. Send a message again only under its logged idempotency_key.

      # A message that is still sent after its client has disconnected does not count as lost.
      - alert: WaspyRequestsNotServed
        expr: |
          sum by (account, caller, reason) (increase(waspy_proxy_lost_requests_total{reason!="in-doubt"}[5m]))
          > on (account, caller) group_left
          0.05 * sum by (account, caller) (increase(waspy_proxy_requests_total[5m]))
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.caller }} lost {{ printf "%.0f" $value }} requests in 5 min, because
            {{ if eq $labels.reason "hung-up" }}it disconnected before its response
            {{- else if eq $labels.reason "no-room" }}the quota or the queue had no room
            {{- else }}Waspy was failing{{ end }}
          description: The status page names the setting that would have kept them, and says if the outbox has no store.

      # The first half counts those that were served or gave up, and the second those that still wait.
      - alert: WaspyChatIsWaiting
        expr: |
          histogram_quantile(0.95,
            sum by (account, le) (rate(waspy_proxy_wait_seconds_bucket{rank=~"light|live"}[5m]))
          ) > 5
          or max by (account) (waspy_proxy_oldest_wait_seconds{rank=~"light|live"}) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Chat and low-volume callers wait over 5 s on account {{ $labels.account }}"
          description: Raise quota.reserve, or mark the high-volume caller bulk.

      - alert: WaspyRateLimited
        expr: sum by (account) (increase(waspy_proxy_upstream_rate_limited_total[10m])) > 3
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Waspy repeatedly returns 429 on account {{ $labels.account }}"
          description: Look for apps that bypass the proxy and replicas that share no quota. Check quota.limit.

      - alert: WaspyOutsiders
        expr: max by (account) (waspy_proxy_outsiders_use / waspy_proxy_quota_limit) > 0.25
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the quota of account {{ $labels.account }} bypasses the proxy"
          description: Point those apps at the proxy.

      - alert: WaspyProxyRedisLost
        expr: min by (instance) (waspy_proxy_redis_up) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The proxy at {{ $labels.instance }} cannot share the quota through Redis or PostgreSQL"
          description: Restore that server. Until then, replicas count each other as external usage.

      - alert: WaspyOutboxStoreFailing
        expr: waspy_proxy_outbox_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The proxy at {{ $labels.instance }} cannot store requests, so it gives no receipts"
          description: The status page and the log give the cause. A restart drops the messages that wait in memory.

      # Every replica reports the same store, so the count is not summed across instances.
      - alert: WaspyOutboxBlocked
        expr: max by (account, caller, template, status, code) (waspy_proxy_outbox_blocked_requests) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: >-
            Waspy rejects the stored requests of {{ $labels.caller }}
            {{- with $labels.template }} for template {{ . }}{{ end }}
            with {{ $labels.status }} {{ $labels.code }}, and {{ $value }} stay queued
          description: Correct the plan, API key or template before they expire. Sending resumes by itself.

      # Their clients no longer wait, so nobody else will notice. Requests can expire while a proxy is stopped, so
      # the second half catches a series whose very first sample is not zero.
      - alert: WaspyOutboxRequestsLost
        expr: |
          sum by (account, state) (
            increase(waspy_proxy_outbox_ended_total{state=~"expired|unknown"}[10m]) > 0
            or (
              waspy_proxy_outbox_ended_total{state=~"expired|unknown"} > 0
              unless waspy_proxy_outbox_ended_total offset 10m
            )
          )
        labels: { severity: warning }
        annotations:
          summary: "Stored requests on account {{ $labels.account }} ended {{ $labels.state }}"
          description: "`waspy-proxy outbox list --state {{ $labels.state }}` shows them."

      - alert: WaspyCallbacksUndelivered
        expr: max by (caller) (waspy_proxy_outbox_callbacks_pending and waspy_proxy_outbox_oldest_callback_seconds > 300)
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ with $labels.caller }}The callback_url of {{ . }}{{ else }}outbox.callback_url{{ end }}
            has {{ $value }} undelivered callbacks, the oldest for over 5 minutes
          description: The status page and the log give the cause. Delivery is retried until outbox.keep ends.
