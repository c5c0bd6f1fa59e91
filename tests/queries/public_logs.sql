-- Each query follows a comment that names its public log. See `query.rs`.

-- erddap
SELECT path, count(*) FROM events GROUP BY path ORDER BY count(*) DESC, path LIMIT 5;

-- erddap
SELECT method, sum(1) AS n FROM events GROUP BY 1 ORDER BY 2 DESC, 1;

-- erddap
SELECT status, count(*) * 1.0 / sum(count(*)) OVER () AS share FROM events GROUP BY status ORDER BY status;

-- erddap
WITH d AS (SELECT utc_date, count(*) AS n FROM events GROUP BY 1) SELECT utc_date, n - lag(n) OVER (ORDER BY utc_date) AS change FROM d ORDER BY utc_date;

-- erddap
SELECT count(*) * 1000000 AS ppm FROM events;

-- retail
WITH d AS (SELECT period, sum(hits) AS n FROM counts GROUP BY 1) SELECT period, avg(n) OVER (ORDER BY period) AS m FROM d ORDER BY period;

-- retail
SELECT id, hits, sum(hits) OVER (ORDER BY hits DESC) AS total FROM counts WHERE period = '2011-03-01' ORDER BY hits DESC, id;

-- erddap
SELECT date_trunc('hour', ts) AS h, count(*) AS n FROM events GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 5;

-- erddap
SELECT count(*) AS n FROM events WHERE ts >= '2024-05-18T10:00:00Z';

-- erddap
SELECT count(*) AS n FROM events WHERE ts > now() - INTERVAL '1000 days';

-- erddap
SELECT extract(hour FROM ts AT TIME ZONE 'Europe/Stockholm') AS h, count(*) AS n FROM events GROUP BY 1 ORDER BY 1;

-- erddap
SELECT percentile_cont(0.95) WITHIN GROUP (ORDER BY bytes) AS p FROM events;

-- erddap
SELECT min(ts), max(ts) FROM events;

-- erddap
SELECT regexp_extract(path, '\.(\w+)$', 1) AS extension, count(*) AS n FROM events GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 5;

-- retail
SELECT period, id, hits FROM (SELECT period, id, hits, row_number() OVER (PARTITION BY period ORDER BY hits DESC, id) AS r FROM counts) t WHERE r <= 3 ORDER BY period, hits DESC, id;

-- retail
WITH d AS (SELECT period, sum(hits) AS n FROM counts GROUP BY 1) SELECT period, avg(n) OVER (ORDER BY period ROWS BETWEEN 6 PRECEDING AND CURRENT ROW) AS m FROM d ORDER BY period;

-- retail
SELECT id, hits FROM hot WHERE period = (SELECT max(period) FROM hot) ORDER BY rank LIMIT 5;

-- retail
SELECT count(*) AS n FROM hot h WHERE period = '2011-03-02' AND NOT EXISTS (SELECT 1 FROM hot x WHERE x.id = h.id AND x.period = '2011-03-01');

-- erddap
SELECT strftime(ts, '%Y-%m-%d') AS d, count(*) AS n FROM events GROUP BY 1 ORDER BY 1;

-- erddap
SELECT utc_date, sum(CASE WHEN status >= 400 THEN 1 ELSE 0 END) / count(*) AS rate FROM events GROUP BY 1 ORDER BY 1;
