TARGET := $(or $(CARGO_TARGET_DIR),target)
DEBUG := $(TARGET)/debug/preheat
RELEASE := $(TARGET)/release/preheat
# Python environments and servers from conda-forge, shared between checkouts.
export PREHEAT_TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/preheat/tools
TOOLS := $(PREHEAT_TOOLS)
export PATH := $(PATH):/usr/sbin:/sbin:$(HOME)/.cargo/bin
DIST = preheat-$(shell $(RELEASE) --version | cut -d' ' -f2)-$(shell uname -m)-$(shell uname -s | tr A-Z a-z)

REDIS := redis-server:redis-server redis-cli:redis-tools
SERVERS := $(REDIS) mariadbd:mariadb-server '/usr/lib/postgresql/*/bin/initdb:postgresql'
INTEGRATION := cargo test --locked --test integration --
# Most tests wait on servers, so more of them run at once than there are cores.
export RUST_TEST_THREADS ?= 4

.PHONY: demo test sample lint bench dist test-applications test-compat test-clients test-proxies test-s3 test-spark test-install debug release servers applications

demo: debug ## Run the sample job against a private Redis
	@scripts/need $(REDIS)
	@scripts/demo $(DEBUG) var/demo

test: servers $(TOOLS)/query/ready ## Run the tests; with PREHEAT_REAL_DATA set, also those on public logs
	cargo test --locked
	$(if $(PREHEAT_REAL_DATA),$(INTEGRATION) --ignored real_data,@echo "PREHEAT_REAL_DATA is not set, so the tests on public logs did not run.")

sample: debug ## Write a sample shop to var/sample: make sample LINES=1000000 DAYS=30 IDS=50000 SKEW=0.9 RHYTHM=0.5 DRIFT=2 SEED=7
	$(DEBUG) sample var/sample $(LINES:%=--lines %) $(DAYS:%=--days %) $(IDS:%=--ids %) $(SKEW:%=--skew %) \
		$(RHYTHM:%=--rhythm %) $(DRIFT:%=--drift %) $(SEED:%=--seed %)

lint: $(TOOLS)/lint/ready ## rustfmt, clippy, ruff and mypy
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	$(TOOLS)/lint/bin/ruff check
	$(TOOLS)/lint/bin/ruff format --check
	$(TOOLS)/lint/bin/mypy benches jobs

BENCH_APPLICATIONS := $(if $(filter cold-start,$(or $(SUITES),cold-start)),$(TOOLS)/applications/ready) \
	$(if $(filter replay,$(SUITES)),applications)
bench: release servers $(TOOLS)/bench/ready $(BENCH_APPLICATIONS) ## Time preheat beside its peers: make bench SUITES="peers load"
	@scripts/need /usr/bin/time:time zstd:zstd bzip2:bzip2 xz:xz-utils curl:curl
	$(TOOLS)/bench/bin/python -B benches/main.py $(RELEASE) $(SUITES)

dist: release ## Pack a stripped binary, man pages and completions into dist/
	rm -rf dist/$(DIST) && mkdir -p dist/$(DIST)
	strip -o dist/$(DIST)/preheat $(RELEASE)
	$(RELEASE) manual dist/$(DIST)
	cp -R README.md CHANGELOG.md LICENSE docs jobs dist/$(DIST)
	tar -czf dist/$(DIST).tar.gz -C dist $(DIST)

test-compat: servers $(TOOLS)/redis6/bin $(TOOLS)/redis8/bin $(TOOLS)/valkey/bin $(TOOLS)/mysql/bin ## The suite on Redis 6.2 and 8, Valkey and MySQL
	PREHEAT_REDIS=$(TOOLS)/redis8/bin/redis-server PREHEAT_MYSQL=$(TOOLS)/mysql/bin/mysqld $(INTEGRATION)
	PREHEAT_REDIS=$(TOOLS)/valkey/bin/valkey-server $(INTEGRATION)
	PREHEAT_REDIS=$(TOOLS)/redis6/bin/redis-server $(INTEGRATION)

test-applications: debug applications ## Replay into Wagtail, django-cacheops and MediaWiki behind nginx, beside a crawler
	PREHEAT_BINARY=$(abspath $(DEBUG)) PYTHONPATH=benches $(TOOLS)/applications/bin/python -B tests/applications/test_replay.py

test-clients: servers $(TOOLS)/clients/ready $(TOOLS)/node_modules ## The recipes' clients, DuckDB, Chromium, promtool, systemd and cron
	@scripts/need php:php-cli chromium:chromium promtool:prometheus systemd-analyze:systemd cron:cron
	@scripts/need /usr/share/php/Illuminate/Cache:php-illuminate-cache /usr/share/php/Illuminate/Redis:php-illuminate-redis \
		'/usr/lib/php/*/redis.so:php-redis' javac:default-jdk-headless /usr/share/java/jackson-databind.jar:libjackson2-databind-java \
		go:golang-go /usr/share/gocode/src/github.com/vmihailenco/msgpack:golang-github-vmihailenco-msgpack.v5-dev \
		/usr/share/gocode/src/github.com/klauspost/compress:golang-github-klauspost-compress-dev
	$(INTEGRATION) --ignored clients::

test-proxies: servers ## PgBouncer and Twemproxy
	@scripts/need pgbouncer:pgbouncer nutcracker:nutcracker
	$(INTEGRATION) --ignored connections::proxies

test-s3: $(TOOLS)/seaweed/bin ## Logs and a store in a bucket, on SeaweedFS
	$(INTEGRATION) --ignored cloud::s3

test-spark: $(TOOLS)/spark/ready ## jobs/spark on a cluster of two workers
	@scripts/need java:default-jre-headless
	$(INTEGRATION) --ignored cloud::spark

test-install: ## Both kinds of `cargo install`
	@scripts/need $(REDIS)
	scripts/check-install

debug:
	@scripts/need cc:build-essential
	cargo build --locked

release:
	@scripts/need cc:build-essential
	cargo build --locked --release

servers:
	@scripts/need cc:build-essential $(SERVERS) nginx:nginx-light logrotate:logrotate openssl:openssl \
		/usr/lib/python3/dist-packages/redis:python3-redis /usr/share/i18n/locales/de_DE:locales

applications: $(TOOLS)/applications/ready
	@scripts/need $(REDIS) nginx:nginx-light php:php-cli php-cgi:php-cgi '/usr/lib/php/*/redis.so:php-redis' \
		'/usr/lib/php/*/pdo_sqlite.so:php-sqlite3' /usr/share/mediawiki:mediawiki

PIP_applications := wagtail django-cacheops gunicorn redis
PIP_lint := ruff mypy
PIP_bench := polars duckdb chdb redis pytz
PIP_clients := django django-redis redis duckdb pyyaml
PIP_query := duckdb pytz
PIP_spark := pyspark
$(TOOLS)/clients/ready: Makefile
$(TOOLS)/%/ready:
	@scripts/need '/usr/lib/python3*/ensurepip:python3-venv'
	python3 -m venv $(@D) && $(@D)/bin/pip install -q $(PIP_$*) && touch $@

CONDA_redis6 := 'redis-server=6.2'
CONDA_redis8 := 'redis-server>=8'
CONDA_valkey := valkey-server
CONDA_mysql := mysql-server
CONDA_seaweed := seaweedfs
$(TOOLS)/%/bin:
	@command -v micromamba >/dev/null || { echo "This needs micromamba, to fetch $(CONDA_$*) from conda-forge." >&2; exit 1; }
	micromamba create -q -y -p $(@D) -c conda-forge $(CONDA_$*)

$(TOOLS)/node_modules: Makefile
	@node -e 'process.exit(parseInt(process.versions.node) >= 26 ? 0 : 1)' || { echo "This needs Node.js 26 or later." >&2; exit 1; }
	npm install --silent --prefix $(TOOLS) keyv@6 @keyv/redis@6 && touch $@
