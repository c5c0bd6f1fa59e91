<?php
// Extends the settings that MediaWiki's installer generated.
$siteDirectory = getenv('SITE_DIRECTORY');
require "$siteDirectory/LocalSettings.php";

$wgArticlePath = '/wiki/$1';
$wgCacheDirectory = "$siteDirectory/cache";
$wgObjectCaches['redis'] = ['class' => 'RedisBagOStuff', 'servers' => [substr(getenv('REDIS_URL'), strlen('redis://'))]];
$wgMainCacheType = $wgParserCacheType = $wgMessageCacheType = 'redis';
// Background jobs would add queries to arbitrary requests.
$wgJobRunRate = 0;
$wgDebugDumpSql = true;
$wgDebugLogGroups['DBQuery'] = "$siteDirectory/queries.log";
