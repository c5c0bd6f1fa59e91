<?php
// Reads or writes a product through Laravel's Redis cache store, with the prefixes of a new application.
//
// usage: php laravel_cache.php read|write

require 'Illuminate/Cache/autoload.php';
require 'Illuminate/Redis/autoload.php';

$redis = new Illuminate\Redis\RedisManager(null, 'phpredis', [
    'options' => ['prefix' => 'laravel-database-laravel-cache-'],
    'default' => ['url' => getenv('REDIS_URL') . '/1'],
]);
$cache = new Illuminate\Cache\Repository(new Illuminate\Cache\RedisStore($redis));

if ($argv[1] === 'write') {
    $cache->put('product:1', ['id' => 1, 'name' => 'Thé', 'price' => 2.5], 86400);
    $cache->put('price:1', 2.5, 86400);
} else {
    echo json_encode([$cache->get('product:1'), $cache->get('price:1') * 2], JSON_UNESCAPED_UNICODE);
}
