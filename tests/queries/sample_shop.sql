-- Compared with DuckDB on one store. See `query.rs`. A query without ORDER BY is compared as a set of rows.

-- Grouping
SELECT path, count(*) FROM events GROUP BY path ORDER BY count(*) DESC, path LIMIT 3;
SELECT status, sum(1), min(bytes), max(bytes), avg(bytes) FROM events GROUP BY 1;
SELECT status // 100 AS class, count(*) FROM events GROUP BY class;
SELECT status, count(*) FROM events GROUP BY ALL ORDER BY ALL;
SELECT method, status, count(*) AS n FROM events GROUP BY ROLLUP (method, status);
SELECT method, status, count(*) AS n FROM events GROUP BY GROUPING SETS ((method), (status));
SELECT id, sum(hits) AS total FROM counts GROUP BY id HAVING total > 20 ORDER BY total DESC, id;
SELECT id FROM counts GROUP BY id HAVING sum(hits) / count(*) > 7.5 ORDER BY sum(hits) DESC, id;
SELECT id, sum(hits) AS hits FROM counts GROUP BY id ORDER BY hits DESC, id LIMIT 5;
SELECT -hits FROM hot ORDER BY hits DESC LIMIT 5;
SELECT -hits AS hits FROM hot ORDER BY hits + 0 LIMIT 5;
SELECT id, sum(hits) AS hits FROM counts GROUP BY id ORDER BY sum(hits) / count(*) DESC, -sum(hits), id LIMIT 9;
SELECT count(DISTINCT path), count(DISTINCT status), sum(DISTINCT bytes) FROM events;
SELECT count(*) FILTER (WHERE status = 404), sum(bytes) FILTER (WHERE status = 200) FROM events;
SELECT count_if(status >= 400), sum(status = 200), bool_or(status = 500), bool_and(bytes > 0) FROM events;
SELECT median(bytes), median(status), quantile_cont(bytes, 0.9), stddev(bytes), variance(bytes) FROM events;
SELECT status, quantile_disc(bytes, 0.55), quantile_disc(duration_ms, 0.99), quantile_disc(bytes, 0) FROM events GROUP BY 1;
SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY bytes), mode(status), mode() WITHIN GROUP (ORDER BY path) FROM events;
SELECT period, arg_max(id, share), arg_min(id, rank), max_by(hits, rank) FROM hot WHERE cache = 'product' GROUP BY 1;
SELECT period, string_agg(id, ',' ORDER BY rank), list(hits ORDER BY rank) FROM hot WHERE rank <= 3 AND cache = 'product' GROUP BY 1;
SELECT string_agg(DISTINCT method, '|' ORDER BY method) FROM events;
SELECT first(id ORDER BY rank), last(id ORDER BY rank) FROM plan WHERE cache = 'product';
SELECT corr(hits, rank), covar_pop(hits, rank), regr_slope(ln(hits), ln(rank)) FROM hot;
SELECT CASE WHEN bytes < 1000 THEN 'small' WHEN bytes < 9000 THEN 'medium' ELSE 'large' END AS size, count(*) FROM events GROUP BY size;
SELECT floor(bytes / 5000) * 5000 AS bucket, count(*) FROM events GROUP BY 1;
SELECT DISTINCT method, status FROM events;
SELECT DISTINCT ON (period) period, id FROM counts ORDER BY period, hits DESC, id;
SELECT Status, COUNT(*) AS Requests FROM Events GROUP BY STATUS ORDER BY requests DESC, status;
SELECT id, sum(hits) AS hits FROM counts GROUP BY id HAVING hits > 20 ORDER BY hits DESC, id OFFSET 2 ROWS FETCH FIRST 3 ROWS ONLY;

-- Windows
SELECT period, n - lag(n) OVER (ORDER BY period) FROM (SELECT period, count(*) AS n FROM counts GROUP BY 1) ORDER BY 1;
SELECT period, avg(sum(hits)) OVER (ORDER BY period) FROM counts GROUP BY 1 ORDER BY 1;
SELECT period, sum(sum(hits)) OVER (ORDER BY period ROWS BETWEEN 1 PRECEDING AND 1 FOLLOWING) FROM counts GROUP BY 1;
SELECT status, 100 * count(*) / sum(count(*)) OVER () FROM events GROUP BY 1;
SELECT id, sum(hits) OVER (PARTITION BY period ORDER BY hits DESC) FROM hot;
SELECT id, rank() OVER w, dense_rank() OVER w, percent_rank() OVER w, cume_dist() OVER w FROM hot WINDOW w AS (PARTITION BY period ORDER BY hits DESC);
SELECT id, row_number() OVER (ORDER BY score DESC, cache, id) - 10 FROM plan;
SELECT id, ntile(7) OVER (ORDER BY cache, rank) FROM plan;
SELECT period, id FROM counts QUALIFY row_number() OVER (PARTITION BY period ORDER BY hits DESC, id) <= 2;
SELECT id, lead(hits, 2, -1) OVER (PARTITION BY cache, id ORDER BY period) FROM hot;
SELECT id, first_value(hits) OVER w, last_value(hits) OVER w, nth_value(hits, 2) OVER w FROM hot WINDOW w AS (PARTITION BY cache, id ORDER BY period);
SELECT period, sum(n) OVER (ORDER BY period RANGE BETWEEN INTERVAL '1 day' PRECEDING AND CURRENT ROW) FROM (SELECT period, count(*) AS n FROM hot GROUP BY 1);
SELECT id, count(*) OVER (PARTITION BY id), max(hits) OVER (PARTITION BY period), median(hits) OVER (PARTITION BY id) FROM hot;
SELECT id, quantile_disc(hits, 0.5) OVER (PARTITION BY id) FROM hot;
SELECT max(gap) FROM (SELECT epoch(ts) - epoch(lag(ts) OVER (ORDER BY ts)) AS gap FROM events);
SELECT max(extract(epoch FROM gap)) FROM (SELECT ts - lag(ts) OVER (ORDER BY ts) AS gap FROM events);

-- Subqueries and set operations
SELECT id, hits FROM hot WHERE period = (SELECT max(period) FROM hot);
SELECT id, hits / (SELECT sum(hits) FROM counts) FROM hot;
SELECT count(*) FROM counts WHERE hits > (SELECT avg(hits) FROM counts);
SELECT count(*) FROM counts c WHERE hits > (SELECT avg(hits) FROM counts d WHERE d.period = c.period);
SELECT id, (SELECT count(*) FROM hot h WHERE h.id = p.id) FROM plan p;
SELECT count(*) FROM counts WHERE id IN (SELECT id FROM plan);
SELECT count(*) FROM counts WHERE id NOT IN (SELECT id FROM plan);
SELECT count(*) FROM hot WHERE hits NOT IN (SELECT bytes FROM events);
SELECT count(*) FROM hot h WHERE EXISTS (SELECT 1 FROM hot x WHERE x.id = h.id AND x.period = h.period - INTERVAL '1 day');
SELECT count(*) FROM hot WHERE hits >= ALL (SELECT hits FROM hot);
SELECT id FROM hot EXCEPT SELECT id FROM plan;
SELECT id FROM hot INTERSECT SELECT id FROM plan;
SELECT 'hot', count(*) FROM hot UNION ALL SELECT 'plan', count(*) FROM plan;
SELECT hits FROM hot UNION SELECT hits / 2 FROM hot ORDER BY 1;
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 5) SELECT i, i * i FROM n;
SELECT id FROM plan ORDER BY cache, rank LIMIT 5 OFFSET 10;
SELECT * FROM (SELECT id, rank FROM plan ORDER BY cache DESC, rank DESC) LIMIT 3;

-- Joins
SELECT h.id, h.hits, c.hits FROM hot h JOIN counts c USING (cache, period, id);
SELECT * FROM hot JOIN counts USING (cache, period, id);
SELECT p.id, count(h.id), sum(h.hits) FROM plan p LEFT JOIN hot h ON h.id = p.id AND h.cache = p.cache GROUP BY 1;
SELECT count(*), count(p.id), count(h.id) FROM plan p FULL JOIN hot h ON h.id = p.id;
SELECT count(*) FROM hot SEMI JOIN plan USING (cache, id);
SELECT count(*) FROM hot ANTI JOIN plan USING (cache, id);
SELECT a.id, b.hits - a.hits FROM hot a JOIN hot b ON a.id = b.id AND a.cache = b.cache AND b.period = a.period + 1;
SELECT count(*) FROM events e JOIN plan p ON e.path = '/product/' || p.id;
SELECT size, count(*) FROM events, (VALUES (100), (10000)) AS t(size) WHERE bytes > size GROUP BY 1;
SELECT utc_date, count(*) FROM events JOIN (SELECT DISTINCT period FROM hot) d ON utc_date = d.period GROUP BY 1;

SELECT * FROM plan LEFT JOIN (SELECT id, hits FROM hot WHERE period = '2026-03-28') a USING (id);
SELECT * FROM (SELECT id, hits FROM hot WHERE period = '2026-03-28') z FULL JOIN (SELECT id, rank FROM plan) a USING (id);
SELECT id, count(hits) FROM hot RIGHT JOIN (VALUES ('1'), ('none')) AS t(id) USING (id) WHERE id <> '' GROUP BY id ORDER BY id;
SELECT hits FROM (SELECT id, hits FROM hot WHERE period = '2026-03-28') z FULL JOIN plan USING (id) ORDER BY id;
SELECT p.*, h.hits FROM plan p JOIN hot h USING (id, cache) JOIN counts USING (id, period);

-- Times and time zones
SELECT date_trunc('hour', ts), count(*) FROM events GROUP BY 1;
SELECT date_trunc('week', ts), date_trunc('month', utc_date), count(*) FROM events GROUP BY 1, 2;
SELECT date(ts), hour(ts), count(*) FROM events GROUP BY 1, 2;
SELECT DISTINCT year(ts), month(ts), day(ts), week(ts), dayofweek(ts), isodow(ts), dayofyear(ts), dayname(ts) FROM events;
SELECT DISTINCT extract(dow FROM ts), extract(isodow FROM ts), extract(doy FROM ts), extract(quarter FROM ts) FROM events;
SELECT minute(ts), second(ts), extract(epoch FROM ts) FROM events ORDER BY ts LIMIT 9;
SELECT time_bucket(INTERVAL '15 minutes', ts), count(*) FROM events GROUP BY 1;
SELECT time_bucket(INTERVAL '7 days', ts), time_bucket(INTERVAL '1 month', ts), count(*) FROM events GROUP BY 1, 2;
SELECT time_bucket(INTERVAL 5 HOUR, ts), count(*) FROM events GROUP BY 1;
SELECT strftime(ts, '%Y-%m-%d %H'), strftime(utc_date, '%a %d %b'), count(*) FROM events GROUP BY 1, 2;
SELECT substr(CAST(ts AS TEXT), 1, 13), count(*) FROM events GROUP BY 1;
SELECT count(*) FROM events WHERE ts >= '2026-03-29T01:00:00Z';
SELECT count(*) FROM events WHERE ts BETWEEN '2026-03-29 02:00:00+02:00' AND '2026-03-29 12:00';
SELECT count(*) FROM events WHERE ts < TIMESTAMP '2026-03-29 01:30:00' AND ts >= DATE '2026-03-28';
SELECT count(*) FROM events WHERE ts < now() - INTERVAL '1 day' AND utc_date < current_date - 1;
SELECT count(*) FROM events WHERE ts > (SELECT max(ts) FROM events) - INTERVAL 6 HOUR;
SELECT hour(ts AT TIME ZONE 'Europe/Berlin'), count(*) FROM events WHERE utc_date = '2026-03-29' GROUP BY 1;
SELECT CAST(ts AT TIME ZONE 'America/Los_Angeles' AS DATE), count(*) FROM events GROUP BY 1;
SELECT date_trunc('day', timezone('Asia/Kolkata', ts)), count(*) FROM events GROUP BY 1;
SELECT count(*) FROM events WHERE ts >= TIMESTAMP '2026-03-29 12:00:00' AT TIME ZONE 'Europe/Berlin';
SELECT max(utc_date) - min(utc_date), date_diff('hour', min(ts), max(ts)), date_diff('month', min(ts), max(ts)) FROM events;
SELECT DISTINCT period + INTERVAL '90 minutes', CAST(period - INTERVAL '1 month' AS DATE) FROM hot;
SELECT strptime('29.03.2026 10:00', '%d.%m.%Y %H:%M'), to_timestamp(1772323200), make_date(2026, 2, 28) + 1;
SELECT count(*) FROM counts WHERE period IN ('2026-03-28', '2026-03-30') OR cache <> 'product';

SELECT ts - bytes * INTERVAL '1 second', epoch_ms(ts) FROM events WHERE status = 404;
SELECT DISTINCT utc_date + INTERVAL '1 hour' * 3 FROM events;
SELECT median(ts), quantile_cont(ts, 0), median(utc_date), avg(CAST(status = 200 AS INT)) FROM events WHERE status = 404 AND ts < '2026-03-28 01:00';
SELECT date_part('hour', max(ts) - min(ts)), extract(day FROM max(ts) - min(ts)), epoch(max(ts) - min(ts)) FROM events;
SELECT hour(ts AT TIME ZONE 'UTC' AT TIME ZONE 'Asia/Tokyo'), count(*) FROM events GROUP BY 1;
SELECT date('2026-03-29T00:00:00+01:00'), '2026-03-29T23:00:00-05:00'::DATE;

-- Text
SELECT regexp_extract(path, '^/(\w+)/', 1), count(*) FROM events GROUP BY 1;
SELECT regexp_extract(path, '\d+'), count(*) FROM events GROUP BY 1;
SELECT count(*) FROM events WHERE regexp_matches(path, '\d{3}$') AND NOT regexp_full_match(path, '/product/1\d+');
SELECT regexp_replace(path, '\d', 'N', 'g'), regexp_replace(path, '/(\w)', '\1'), count(*) FROM events GROUP BY 1, 2;
SELECT split_part(path, '/', 2), string_split(path, '/')[3], count(*) FROM events GROUP BY 1, 2;
SELECT count(*) FROM events WHERE path LIKE '/product/1_' OR path ILIKE '%CAFÉ%';
SELECT DISTINCT length(path), upper(left(path, 4)), right(path, 2), strpos(path, 'd'), substr(path, -3, 2), substr(path, 0, 3) FROM events;
SELECT DISTINCT method || ' ' || status, concat(method, host, '!'), concat_ws('-', method, host), lpad(method, 6, '*') FROM events;
SELECT DISTINCT trim(path, '/'), replace(path, '/', ''), starts_with(path, '/p'), contains(path, '1'), reverse(path) FROM events;
SELECT sum(TRY_CAST(split_part(path, '/', 3) AS INTEGER)) FROM events;
SELECT id FROM plan WHERE cache = 'product' ORDER BY id::INT DESC LIMIT 5;
SELECT count(*) FROM events WHERE status = '404' OR bytes > '9000';

SELECT DISTINCT length(string_split(path, '/')), len(path), substr(path, length(path) - 14), substr(path, 1 + 2, -2) FROM events;
SELECT count(*) FROM events WHERE ts || '' LIKE '2026-03-29 10%';
SELECT DISTINCT string_split(path, '/') || ['x'] FROM events;

-- Nulls
SELECT count(*), count(bytes), count(host), count(duration_ms), avg(duration_ms) FROM events;
SELECT bytes FROM events ORDER BY bytes DESC LIMIT 3;
SELECT DISTINCT host FROM events ORDER BY host;
SELECT DISTINCT status FROM events ORDER BY status NULLS FIRST;
SELECT count(*) FROM events WHERE status <> 200;
SELECT count(*) FROM events WHERE status IS DISTINCT FROM 200;
SELECT count(*) FROM events WHERE status NOT IN (200, NULL);
SELECT sum(bytes), avg(bytes), max(path), count(*), quantile_disc(bytes, 0.5) FROM events WHERE status = 999;
SELECT DISTINCT coalesce(host, 'none'), ifnull(status, 0), nullif(status, 200), greatest(status, 300), status + NULL FROM events;
SELECT if(bytes IS NULL, 'missing', 'known'), sum(bytes / nullif(status - 200, 0)) FROM events GROUP BY 1;

-- Arithmetic and overflow
SELECT count(*) * 1000000, count(*) - 1000000, -count(*) FROM events;
SELECT sum(bytes * bytes), sum(bytes * 1000000000) FROM events;
SELECT sum(status), sum(status * status) FROM events;
SELECT 7 / 2, -7 / 2, 7 // 2, -7 // 2, -7 % 3, mod(7, -3), 7.5 % 2, 1 / 3 * 3;
SELECT round(2.5), round(-2.5), round(1234.567, 2), round(1250, -2), ceil(2.1), floor(-2.1), abs(-3), sign(-9), trunc(2.9);
SELECT CAST(avg(bytes) AS INTEGER), CAST(avg(bytes) + 0.5 AS BIGINT), avg(bytes)::DECIMAL(12, 2) FROM events;
SELECT 2.5::INT, CAST(9007199254740993 AS BIGINT), floor(log(1000)), power(2, 40), power(2, -1), sqrt(2), ln(10), log(1000), log2(8), exp(1);
SELECT round(100.0 * sum(CASE WHEN status >= 400 THEN 1 ELSE 0 END) / count(*), 2) FROM events;
SELECT sum(x) FROM (VALUES (9223372036854775807), (1), (-2)) AS t(x);
SELECT sum(x) FROM (VALUES (9223372036854775807), (1)) AS t(x);
SELECT max(bytes) * 9223372036854775807 FROM events;
