-- a2a-sql-store, format 1. docs/schema.md describes every column.
-- Safe to run twice, since more than one migration ledger may list it.

-- The lock that the store itself migrates under.
SELECT pg_advisory_xact_lock(1630691699, 0);

CREATE TABLE IF NOT EXISTS a2a_format (
    format            bigint PRIMARY KEY,
    oldest_compatible bigint NOT NULL
);

-- A second run must change nothing: a later format may have replaced what this one creates.
DO $format_1$
BEGIN
IF EXISTS (SELECT FROM a2a_format) THEN
    RETURN;
END IF;

-- Spare room on each page, and no index on what a chunk changes, keep its update heap-only.
CREATE TABLE a2a_tasks (
    id               text COLLATE "C" PRIMARY KEY,
    owner            text COLLATE "C",
    context_id       text COLLATE "C" NOT NULL,
    state            text COLLATE "C" NOT NULL,
    status_time      text COLLATE "C" NOT NULL,
    version          bigint NOT NULL,
    write_id         bigint NOT NULL,
    revision         bigint NOT NULL,
    created_at       bigint NOT NULL,
    updated_at       bigint NOT NULL,
    ended_at         bigint,
    size             bigint NOT NULL,
    status_size      bigint NOT NULL,
    message_count    bigint,
    artifact_count   bigint,
    folded_version   bigint NOT NULL,
    listed_version   bigint NOT NULL,
    pending_size     bigint NOT NULL,
    events_from      bigint,
    trim_version     bigint,
    trim_since       bigint,
    shard            bigint NOT NULL,
    lease_token      bigint,
    lease_expires_ms bigint
) WITH (fillfactor = 80);

-- `shard >= 0` and `context_id IS NOT NULL` always hold. Only queries meant for an index imply its
-- predicate, so no other is given it, not even while the table is empty and all plans cost alike.
CREATE INDEX a2a_tasks_by_state
    ON a2a_tasks (state, status_time, id) WHERE shard >= 0;
CREATE INDEX a2a_tasks_by_owner
    ON a2a_tasks (owner, state, status_time, id) WHERE owner IS NOT NULL;
CREATE INDEX a2a_tasks_by_context
    ON a2a_tasks (context_id, status_time, id) WHERE context_id IS NOT NULL;
CREATE INDEX a2a_tasks_ended ON a2a_tasks (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX a2a_tasks_leased ON a2a_tasks (lease_token) WHERE lease_token IS NOT NULL;
CREATE INDEX a2a_tasks_to_trim ON a2a_tasks (trim_since) WHERE trim_since IS NOT NULL;

-- JSON is text: jsonb refuses U+0000 and rewrites numbers. A body that fits a page stays on it.
CREATE TABLE a2a_task_bodies (
    task_id   text COLLATE "C" PRIMARY KEY,
    status    text NOT NULL,
    metadata  text,
    history   text,
    artifacts text
) WITH (toast_tuple_target = 8160);

CREATE TABLE a2a_task_changes (
    task_id        text COLLATE "C" NOT NULL,
    version        bigint NOT NULL,
    write_id       bigint NOT NULL,
    status         text,
    metadata       text,
    history        text,
    artifacts      text,
    artifact_edits text,
    event          text,
    PRIMARY KEY (task_id, version)
) WITH (toast_tuple_target = 8160);

CREATE TABLE a2a_task_labels (
    task_id text COLLATE "C" NOT NULL,
    key     text COLLATE "C" NOT NULL,
    value   text COLLATE "C" NOT NULL,
    PRIMARY KEY (task_id, key)
);
CREATE INDEX a2a_task_labels_by_value
    ON a2a_task_labels (key, value, task_id) WHERE value IS NOT NULL;

-- A task counts once under the owner '', which stands for all tasks, and once under its own.
CREATE TABLE a2a_task_counts (
    owner text COLLATE "C" NOT NULL,
    state text COLLATE "C" NOT NULL,
    shard bigint NOT NULL,
    tasks bigint NOT NULL,
    PRIMARY KEY (owner, state, shard)
) WITH (fillfactor = 50);

CREATE TABLE a2a_push_configs (
    task_id   text COLLATE "C" NOT NULL,
    position  bigint NOT NULL,
    config_id text NOT NULL,
    key_id    text,
    config    text NOT NULL,
    PRIMARY KEY (task_id, position)
);

-- The arguments of a2a_apply_v1. They are not the tables' row types, so that tables can grow.
CREATE TYPE a2a_head_v1 AS (
    id text, owner text, context_id text, state text, status_time text, version bigint,
    write_id bigint, revision bigint, created_at bigint, updated_at bigint, ended_at bigint,
    size bigint, status_size bigint, message_count bigint, artifact_count bigint,
    folded_version bigint, listed_version bigint, pending_size bigint, events_from bigint,
    trim_version bigint, trim_since bigint, shard bigint, lease_token bigint,
    lease_ms bigint, was_revision bigint);
-- Its payloads follow the position `at` in the array of texts.
CREATE TYPE a2a_part_v1 AS (id text, version bigint, write_id bigint, at integer);
CREATE TYPE a2a_move_v1 AS (id text, owner text, state text, shard bigint, tasks integer);
CREATE TYPE a2a_extra_v1 AS (id text, labels json, push json);

-- Applies a batch of planned writes in one round trip, with one statement for each kind of step.
-- Returns the ids of those whose task was no longer at the revision they were planned against.
-- Callers sort the batch by id, and counts are locked in key order, so batches do not deadlock.
-- Plans are cached, so one made while a table was empty must not scan it: BETWEEN is an equality
-- that can only be joined by an index lookup for each element, in the array's order.
CREATE FUNCTION a2a_apply_v1(
    inserts a2a_head_v1[], updates a2a_head_v1[], trims a2a_part_v1[], bodies a2a_part_v1[],
    changes a2a_part_v1[], moves a2a_move_v1[], extras a2a_extra_v1[], deletes text[], texts text[]
) RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashagg = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = '1s'
AS $$
DECLARE
    now_ms bigint := date_part('epoch', clock_timestamp()) * 1000;
    inserted bigint := 0;
    updated bigint := 0;
    stale text[] := '{}';
    extra a2a_extra_v1;
BEGIN
    IF cardinality(inserts) > 0 THEN
        INSERT INTO a2a_tasks SELECT
            w.id, w.owner, w.context_id, w.state, w.status_time, w.version, w.write_id,
            w.revision, w.created_at, w.updated_at, w.ended_at, w.size, w.status_size,
            w.message_count, w.artifact_count, w.folded_version, w.listed_version,
            w.pending_size, w.events_from, w.trim_version, w.trim_since, w.shard,
            w.lease_token, now_ms + w.lease_ms
        FROM unnest(inserts) w ON CONFLICT (id) DO NOTHING;
        GET DIAGNOSTICS inserted = ROW_COUNT;
    END IF;
    IF cardinality(updates) > 0 THEN
        UPDATE a2a_tasks t SET
            owner = w.owner, context_id = w.context_id, state = w.state,
            status_time = w.status_time, version = w.version, write_id = w.write_id,
            revision = w.revision, created_at = w.created_at, updated_at = w.updated_at,
            ended_at = w.ended_at, size = w.size, status_size = w.status_size,
            message_count = w.message_count, artifact_count = w.artifact_count,
            folded_version = w.folded_version, listed_version = w.listed_version,
            pending_size = w.pending_size, events_from = w.events_from,
            trim_version = w.trim_version, trim_since = w.trim_since, lease_token = w.lease_token,
            lease_expires_ms = CASE WHEN w.lease_token IS NOT NULL
                THEN coalesce(now_ms + w.lease_ms, t.lease_expires_ms) END
        FROM unnest(updates) w WHERE t.id BETWEEN w.id AND w.id AND t.revision = w.was_revision;
        GET DIAGNOSTICS updated = ROW_COUNT;
    END IF;
    IF inserted + updated < cardinality(inserts) + cardinality(updates) THEN
        stale := ARRAY(
            SELECT w.id FROM unnest(inserts || updates) w
            WHERE w.revision IS DISTINCT FROM (SELECT revision FROM a2a_tasks WHERE id = w.id));
    END IF;

    IF cardinality(trims) > 0 THEN
        DELETE FROM a2a_task_changes c USING unnest(trims) w
        WHERE c.task_id BETWEEN w.id AND w.id AND c.version <= w.version AND w.id <> ALL (stale);
    END IF;
    IF cardinality(bodies) > 0 THEN
        INSERT INTO a2a_task_bodies
        SELECT id, texts[at + 1], texts[at + 2], texts[at + 3], texts[at + 4]
        FROM unnest(bodies) WHERE id <> ALL (stale)
        ON CONFLICT (task_id) DO UPDATE SET
            status = excluded.status, metadata = excluded.metadata,
            history = excluded.history, artifacts = excluded.artifacts;
    END IF;
    IF cardinality(changes) > 0 THEN
        INSERT INTO a2a_task_changes
        SELECT id, version, write_id,
            texts[at + 1], texts[at + 2], texts[at + 3], texts[at + 4], texts[at + 5], texts[at + 6]
        FROM unnest(changes) WHERE id <> ALL (stale);
    END IF;
    FOREACH extra IN ARRAY extras LOOP
        CONTINUE WHEN extra.id = ANY (stale);
        IF extra.labels IS NOT NULL THEN
            DELETE FROM a2a_task_labels l WHERE l.task_id = extra.id
                AND (l.key, l.value) NOT IN (SELECT * FROM json_each_text(extra.labels));
            INSERT INTO a2a_task_labels SELECT extra.id, * FROM json_each_text(extra.labels)
            ON CONFLICT DO NOTHING;
        END IF;
        IF extra.push IS NOT NULL THEN
            DELETE FROM a2a_push_configs WHERE task_id = extra.id;
            INSERT INTO a2a_push_configs
            SELECT extra.id, n - 1, item ->> 'config_id', item ->> 'key_id', item ->> 'config'
            FROM json_array_elements(extra.push) WITH ORDINALITY p (item, n);
        END IF;
    END LOOP;

    IF cardinality(moves) > 0 THEN
        INSERT INTO a2a_task_counts AS c
        SELECT owner, state, shard, sum(tasks) FROM unnest(moves) WHERE id <> ALL (stale)
        GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
        ON CONFLICT (owner, state, shard) DO UPDATE SET tasks = c.tasks + excluded.tasks;
    END IF;
    IF cardinality(deletes) > 0 THEN
        DELETE FROM a2a_tasks WHERE id = ANY (deletes) AND id <> ALL (stale);
    END IF;
    RETURN stale;
END
$$;

-- Also makes a DELETE typed by hand safe, whatever that session's search_path is.
CREATE FUNCTION a2a_task_deleted_v1() RETURNS trigger LANGUAGE plpgsql
SET search_path = pg_catalog SET enable_seqscan = off SET jit = off
AS $$
BEGIN
    PERFORM set_config('search_path', quote_ident(TG_TABLE_SCHEMA), true);
    DELETE FROM a2a_task_bodies WHERE task_id = OLD.id;
    DELETE FROM a2a_task_changes WHERE task_id = OLD.id;
    DELETE FROM a2a_task_labels WHERE task_id = OLD.id;
    DELETE FROM a2a_push_configs WHERE task_id = OLD.id;
    UPDATE a2a_task_counts SET tasks = tasks - 1
    WHERE owner IN ('', OLD.owner) AND state = OLD.state AND shard = OLD.shard;
    DELETE FROM a2a_task_counts WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM a2a_task_counts WHERE owner IN ('', OLD.owner) AND tasks = 0
        FOR UPDATE SKIP LOCKED));
    RETURN NULL;
END
$$;
CREATE TRIGGER a2a_task_deleted AFTER DELETE ON a2a_tasks
FOR EACH ROW EXECUTE FUNCTION a2a_task_deleted_v1();

-- Finished tasks as A2A 1.0 JSON. The only changes that can be pending on one are a new status
-- and appended messages or artifacts, so joining text is enough.
CREATE VIEW a2a_finished_tasks AS
SELECT t.id, t.owner, t.context_id, t.state,
       to_timestamp(t.created_at / 1e9) AS created_at,
       to_timestamp(t.ended_at / 1e9) AS ended_at,
       ('{"id":' || to_json(t.id) || ',"contextId":' || to_json(t.context_id)
       || ',"status":' || coalesce((
           SELECT c.status FROM a2a_task_changes c
           WHERE c.task_id = t.id AND c.version > t.folded_version AND c.status IS NOT NULL
           ORDER BY c.version DESC LIMIT 1), b.status)
       || CASE WHEN t.artifact_count IS NULL THEN '' ELSE ',"artifacts":[' || coalesce((
           SELECT string_agg(substr(list, 2, length(list) - 2), ',' ORDER BY version) FROM (
               SELECT 0 AS version, b.artifacts AS list
               UNION ALL
               SELECT c.version, c.artifacts FROM a2a_task_changes c
               WHERE c.task_id = t.id AND c.version > t.folded_version) lists
           WHERE list <> '[]'), '') || ']' END
       || CASE WHEN t.message_count IS NULL THEN '' ELSE ',"history":[' || coalesce((
           SELECT string_agg(substr(list, 2, length(list) - 2), ',' ORDER BY version) FROM (
               SELECT 0 AS version, b.history AS list
               UNION ALL
               SELECT c.version, c.history FROM a2a_task_changes c
               WHERE c.task_id = t.id AND c.version > t.folded_version) lists
           WHERE list <> '[]'), '') || ']' END
       || coalesce(',"metadata":' || b.metadata, '') || '}')::json AS task
FROM a2a_tasks t JOIN a2a_task_bodies b ON b.task_id = t.id
WHERE t.ended_at IS NOT NULL;

INSERT INTO a2a_format VALUES (1, 1);

END
$format_1$;
