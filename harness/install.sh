#!/bin/bash
# Installs the programs that the harness runs. Run it as root on Debian.
set -euo pipefail

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends \
    beanstalkd haproxy nginx-light openssl pgbouncer postgresql python3 redis-server strace time valgrind wrk >/dev/null
