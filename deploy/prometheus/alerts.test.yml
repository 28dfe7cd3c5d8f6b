# promtool test rules deploy/prometheus/alerts.test.yml
# Each test has a series that must fire and one, close to it, that must not. A sample is a minute.
rule_files: [alerts.yml]

tests:
  - name: a proxy that stays away fires, and a restart does not
    interval: 1m
    input_series:
      - { series: 'up{job="waspy-proxy", instance="gone"}', values: 1 0 0 0 }
      - { series: 'up{job="waspy-proxy", instance="restarting"}', values: 1 1 1 0 }
    alert_rule_test:
      - alertname: WaspyProxyDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, job: waspy-proxy, instance: gone }
            exp_annotations:
              summary: The proxy at gone does not respond
              description: Read the proxy's log, and check that Prometheus can reach admin_listen.

  - name: an outage fires only while attempts are being made, and one failing call is none
    interval: 1m
    input_series:
      - { series: 'waspy_proxy_outage{account="failing"}', values: 1+0x10 }
      - { series: 'waspy_proxy_upstream_duration_seconds_count{account="failing"}', values: 0+7x10 }
      - { series: 'waspy_proxy_outage{account="flaky"}', values: 0+0x10 }
      - { series: 'waspy_proxy_failures_in_a_row{account="flaky"}', values: 9+0x10 }
      - { series: 'waspy_proxy_upstream_duration_seconds_count{account="flaky"}', values: 0+7x10 }
      - { series: 'waspy_proxy_outage{account="idle"}', values: 1+0x10 }
      - { series: 'waspy_proxy_upstream_duration_seconds_count{account="idle"}', values: 0 9+0x9 }
    alert_rule_test:
      - alertname: WaspyDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, account: failing }
            exp_annotations:
              summary: "Waspy is down, and the queue of account failing is paused"
              description: Check Waspy and the network. The queue resumes by itself.

  - name: one request in doubt fires, even as a caller's first, and clears after ten minutes
    interval: 1m
    input_series:
      - { series: 'waspy_proxy_requests_total{account="a", caller="old", result="unknown"}', values: 0+0x11 1+0x15 }
      - { series: 'waspy_proxy_requests_total{account="a", caller="new", result="unknown"}', values: _x12 1+0x15 }
      - { series: 'waspy_proxy_requests_total{account="a", caller="fine", result="unknown"}', values: _x12 0+0x15 }
    alert_rule_test:
      - alertname: WaspyRequestsInDoubt
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, account: a, caller: old }
            exp_annotations:
              summary: Waspy may or may not have acted on requests from old
              description: Find them in the log. Send a message again only under its logged idempotency_key.
          - exp_labels: { severity: warning, account: a, caller: new }
            exp_annotations:
              summary: Waspy may or may not have acted on requests from new
              description: Find them in the log. Send a message again only under its logged idempotency_key.
      - { alertname: WaspyRequestsInDoubt, eval_time: 25m, exp_alerts: [] }

  - name: lost requests fire with their number and reason, and a few do not
    interval: 1m
    input_series:
      - { series: 'waspy_proxy_requests_total{account="a", caller="crm"}', values: 0+100x10 }
      - { series: 'waspy_proxy_lost_requests_total{account="a", caller="crm", reason="hung-up"}', values: 0+80x10 }
      - { series: 'waspy_proxy_lost_requests_total{account="a", caller="crm", reason="no-room"}', values: 0+6x10 }
      - { series: 'waspy_proxy_requests_total{account="a", caller="bot"}', values: 0+100x10 }
      - { series: 'waspy_proxy_lost_requests_total{account="a", caller="bot", reason="no-room"}', values: 0+4x10 }
    alert_rule_test:
      - alertname: WaspyRequestsNotServed
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, account: a, caller: crm, reason: hung-up }
            exp_annotations:
              summary: "crm lost 400 requests in 5 min, because it disconnected before its response"
              description: The status page names the setting that would have kept them, and says if the outbox has no store.
          - exp_labels: { severity: warning, account: a, caller: crm, reason: no-room }
            exp_annotations:
              summary: "crm lost 30 requests in 5 min, because the quota or the queue had no room"
              description: The status page names the setting that would have kept them, and says if the outbox has no store.

  - name: chat that waits fires, and a campaign that waits does not
    interval: 1m
    input_series:
      - { series: 'waspy_proxy_wait_seconds_bucket{account="chat", rank="live", le="5.0"}', values: 0+8x15 }
      - { series: 'waspy_proxy_wait_seconds_bucket{account="chat", rank="live", le="10.0"}', values: 0+10x15 }
      - { series: 'waspy_proxy_wait_seconds_bucket{account="chat", rank="live", le="+Inf"}', values: 0+10x15 }
      - { series: 'waspy_proxy_wait_seconds_bucket{account="promo", rank="bulk", le="5.0"}', values: 0+0x15 }
      - { series: 'waspy_proxy_wait_seconds_bucket{account="promo", rank="bulk", le="10.0"}', values: 0+10x15 }
      - { series: 'waspy_proxy_wait_seconds_bucket{account="promo", rank="bulk", le="+Inf"}', values: 0+10x15 }
    alert_rule_test:
      - alertname: WaspyChatIsWaiting
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, account: chat }
            exp_annotations:
              summary: Chat and low-volume callers wait over 5 s on account chat
              description: Raise quota.reserve, or mark the high-volume caller bulk.

  - name: chat that is never served fires too
    interval: 1m
    input_series:
      - { series: 'waspy_proxy_oldest_wait_seconds{account="stuck", rank="live"}', values: 12+0x15 }
      - { series: 'waspy_proxy_oldest_wait_seconds{account="promo", rank="bulk"}', values: 200+0x15 }
    alert_rule_test:
      - alertname: WaspyChatIsWaiting
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, account: stuck }
            exp_annotations:
              summary: Chat and low-volume callers wait over 5 s on account stuck
              description: Raise quota.reserve, or mark the high-volume caller bulk.

  - name: repeated 429s fire, and a single one does not
    interval: 1m
    input_series:
      - { series: 'waspy_proxy_upstream_rate_limited_total{account="often"}', values: 0+1x10 }
      - { series: 'waspy_proxy_upstream_rate_limited_total{account="once"}', values: 0 1+0x9 }
    alert_rule_test:
      - alertname: WaspyRateLimited
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, account: often }
            exp_annotations:
              summary: Waspy repeatedly returns 429 on account often
              description: Look for apps that bypass the proxy and replicas that share no quota. Check quota.limit.

  - name: external usage fires above a quarter of the limit
    interval: 1m
    input_series:
      - { series: 'waspy_proxy_outsiders_use{account="small"}', values: 60+0x15 }
      - { series: 'waspy_proxy_quota_limit{account="small"}', values: 120+0x15 }
      - { series: 'waspy_proxy_outsiders_use{account="large"}', values: 60+0x15 }
      - { series: 'waspy_proxy_quota_limit{account="large"}', values: 600+0x15 }
    alert_rule_test:
      - alertname: WaspyOutsiders
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: info, account: small }
            exp_annotations:
              summary: 50% of the quota of account small bypasses the proxy
              description: Point those apps at the proxy.

  - name: a lost Redis fires once for a replica, and a blip does not
    interval: 1m
    input_series:
      - { series: 'waspy_proxy_redis_up{instance="lost", account="a"}', values: 1 0 0 0 }
      - { series: 'waspy_proxy_redis_up{instance="lost", account="b"}', values: 1 0 0 0 }
      - { series: 'waspy_proxy_redis_up{instance="blip", account="a"}', values: 1 0 1 0 }
    alert_rule_test:
      - alertname: WaspyProxyRedisLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: warning, instance: lost }
            exp_annotations:
              summary: The proxy at lost cannot share the quota through Redis or PostgreSQL
              description: Restore that server. Until then, replicas count each other as external usage.

  - name: a store that keeps failing fires, and a blip does not
    interval: 1m
    input_series:
      - { series: 'waspy_proxy_outbox_store_up{instance="full"}', values: 1 1 0 0 }
      - { series: 'waspy_proxy_outbox_store_up{instance="blip"}', values: 1 0 1 0 }
    alert_rule_test:
      - alertname: WaspyOutboxStoreFailing
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, instance: full }
            exp_annotations:
              summary: The proxy at full cannot store requests, so it gives no receipts
              description: The status page and the log give the cause. A restart drops the messages that wait in memory.

  - name: one stored request that expires or ends unknown fires, even right after a start, and a cancelled one does not
    interval: 1m
    input_series:
      - { series: 'waspy_proxy_outbox_ended_total{account="old", state="unknown"}', values: 0+0x11 1+0x15 }
      - { series: 'waspy_proxy_outbox_ended_total{account="old", state="cancelled"}', values: 0+0x11 9+0x15 }
      - { series: 'waspy_proxy_outbox_ended_total{account="new", state="expired"}', values: _x12 1+0x15 }
    alert_rule_test:
      - alertname: WaspyOutboxRequestsLost
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, account: old, state: unknown }
            exp_annotations:
              summary: Stored requests on account old ended unknown
              description: "`waspy-proxy outbox list --state unknown` shows them."
          - exp_labels: { severity: warning, account: new, state: expired }
            exp_annotations:
              summary: Stored requests on account new ended expired
              description: "`waspy-proxy outbox list --state expired` shows them."
      - { alertname: WaspyOutboxRequestsLost, eval_time: 25m, exp_alerts: [] }

  - name: a blocked flow fires once for all replicas with Waspy's code, and a short rejection does not
    interval: 1m
    input_series:
      - series: 'waspy_proxy_outbox_blocked_requests{instance="one", account="a", caller="crm", template="promo", status="402", code="PLAN_EXPIRED"}'
        values: 300+0x3 stale
      - series: 'waspy_proxy_outbox_blocked_requests{instance="two", account="a", caller="crm", template="promo", status="402", code="PLAN_EXPIRED"}'
        values: 300+0x3 stale
      - series: 'waspy_proxy_outbox_blocked_requests{instance="one", account="a", caller="bot", status="401", code="UNAUTHORIZED"}'
        values: 7+0x3 stale
      - series: 'waspy_proxy_outbox_blocked_requests{instance="one", account="a", caller="short", status="403", code="FORBIDDEN"}'
        values: _x3 5 stale
    alert_rule_test:
      - alertname: WaspyOutboxBlocked
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, account: a, caller: crm, template: promo, status: "402", code: PLAN_EXPIRED }
            exp_annotations:
              summary: Waspy rejects the stored requests of crm for template promo with 402 PLAN_EXPIRED, and 300 stay queued
              description: Correct the plan, API key or template before they expire. Sending resumes by itself.
          - exp_labels: { severity: critical, account: a, caller: bot, status: "401", code: UNAUTHORIZED }
            exp_annotations:
              summary: Waspy rejects the stored requests of bot with 401 UNAUTHORIZED, and 7 stay queued
              description: Correct the plan, API key or template before they expire. Sending resumes by itself.
      - { alertname: WaspyOutboxBlocked, eval_time: 5m, exp_alerts: [] }

  - name: callbacks that are undelivered for 5 minutes fire once for all replicas, and a steady stream does not
    interval: 1m
    input_series:
      - { series: 'waspy_proxy_outbox_callbacks_pending{instance="one"}', values: 40+0x7 0 }
      - { series: 'waspy_proxy_outbox_oldest_callback_seconds{instance="one"}', values: 0+60x7 0 }
      - { series: 'waspy_proxy_outbox_callbacks_pending{instance="two"}', values: 40+0x7 0 }
      - { series: 'waspy_proxy_outbox_oldest_callback_seconds{instance="two"}', values: 0+60x7 0 }
      - { series: 'waspy_proxy_outbox_callbacks_pending{instance="one", caller="crm"}', values: 2+0x7 0 }
      - { series: 'waspy_proxy_outbox_oldest_callback_seconds{instance="one", caller="crm"}', values: 0+60x7 0 }
      - { series: 'waspy_proxy_outbox_callbacks_pending{instance="one", caller="steady"}', values: 3+0x8 }
      - { series: 'waspy_proxy_outbox_oldest_callback_seconds{instance="one", caller="steady"}', values: 1+0x8 }
    alert_rule_test:
      - { alertname: WaspyCallbacksUndelivered, eval_time: 4m, exp_alerts: [] }
      - alertname: WaspyCallbacksUndelivered
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: outbox.callback_url has 40 undelivered callbacks, the oldest for over 5 minutes
              description: The status page and the log give the cause. Delivery is retried until outbox.keep ends.
          - exp_labels: { severity: warning, caller: crm }
            exp_annotations:
              summary: The callback_url of crm has 2 undelivered callbacks, the oldest for over 5 minutes
              description: The status page and the log give the cause. Delivery is retried until outbox.keep ends.
      - { alertname: WaspyCallbacksUndelivered, eval_time: 8m, exp_alerts: [] }
