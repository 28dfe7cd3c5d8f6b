# Every setting of waspy-proxy, at its default. Keep only the lines you change.
# Use it with `waspy-proxy --config FILE`, and see what is in effect with `waspy-proxy check --config FILE`.
# Each single value has a variable, which overrides this file: quota.limit has WASPY_PROXY_QUOTA_LIMIT, and so on.
#
#   duration   250ms, 1m 30s, 2h           up to 30d
#   size       32MiB, 1 GB, 4096           1B to 1TiB
#   count      120, 10_000                 up to 1,000,000,000
#   address    localhost:8120, [::1]:8120  port 0 takes a free port
#
# An empty value counts as unset. A relative path starts at the working directory. The file is UTF-8, with or without a
# byte order mark and CRLF.

listen: localhost:8120            # apps use http://localhost:8120/api/v2; 0.0.0.0:8120 serves other machines too
admin_listen: localhost:8121      # health, metrics and the status page
shutdown_grace: 9s                # how long to keep serving after SIGTERM

upstream:
  url: https://api.waspytech.com  # scheme and host; a final /api/v2 is dropped
  timeout: 30s                    # for one attempt; a write gets four times as long, unless retry.also lists it
  ca_file: null                   # a PEM file of more root certificates, for Waspy, Redis and PostgreSQL
  ca_pem: null                    # the same as text, for where there are only variables

quota:                            # of each account
  limit: 120                      # attempts in any span of one window
  window: 60s                     # at least 10ms
  # reserve: 12                   # tokens reserved for low-volume callers; a tenth of the limit unless set
  # pace: 40                      # attempts a second in a burst; unless set, grows with the limit, and is at least 40

queue:
  max_wait: 270s                  # a client has its response within this
  max_requests: 10000             # how many may be queued
  max_bytes: 256MiB               # the bodies of all requests together
  # max_body: 32MiB               # one request's or response's; unless set, no more than max_bytes

retry:
  delays: [1s, 2s, 4s, 8s]        # one retry after each; a 429 or an outage does not count as a retry
  also: []                        # other calls that may be repeated, like "PATCH /api/v2/contacts/:id"
  remember: 30m                   # how long a request is remembered, to detect duplicates; 0s disables that

outbox:                           # stores a message, returns 202, and sends it later
  after: auto                     # on a disconnect, an overload or a shutdown; or also after a wait such as 10s; or never
  store: null                     # a file or postgres://host/database; unset, a file in your state directory
  expires: 12h                    # no attempt starts later than this after arrival
  disconnect_expires: 15m         # the same, after a disconnect without a receipt; not for campaigns or batches
  keep: 7d                        # how long an ended request can be looked up
  max_bytes: 1GiB                 # past this, nothing more is stored
  callback_url: null              # gets a POST when a stored request ends; needs WASPY_PROXY_OUTBOX_CALLBACK_SECRET

redis:                            # shares the quota; without a PostgreSQL store, outbox.after: auto then means never
  url: null                       # redis://host:6379, or rediss:// for TLS; percent-encode the password
  prefix: waspy-proxy             # starts the name of each key

# Names and settings for API keys. A key that is not listed works too, on the account "default".
callers:
  # - name: crm
  #   key_env: CRM_KEY            # the variable that contains the key; or key_sha256, its hash
  #   account: default
  #   priority: bulk              # or live
  #   max_wait: 12s               # a deadline: under auto, its messages are never stored
  #   outbox_after: 1s            # or auto, or never
  #   callback_url: http://localhost:3000/callback
  #   expires: 6h

# Settings for message templates, which override their caller's.
templates:
  # - name: login_code
  #   priority: live
  #   max_wait: 30s               # a deadline: never stored, unless outbox_after below is a duration
  #   once: false                 # true sends the same body only once a day on each account
  #   outbox_after: never
  #   expires: 2h
  #   send_window: 09:00-21:00    # or Mon-Fri 09:00-18:00; outside it, messages are stored and do not expire
  #   time_zone: Europe/Madrid    # required with send_window

# GETs whose 200 responses are reused, for each API key. A write through this proxy invalidates its collection.
cache:
  # - route: GET /api/v2/contacts/:id
  #   ttl: 10s                    # the maximum age of a response
