-- a2a-sql-store, format 1. docs/schema.md describes every column.
-- Safe to run twice, since more than one migration ledger may list it.

CREATE TABLE IF NOT EXISTS a2a_format (
    format            INTEGER NOT NULL PRIMARY KEY,
    oldest_compatible INTEGER NOT NULL
);

CREATE TABLE IF NOT EXISTS a2a_tasks (
    id               TEXT NOT NULL PRIMARY KEY,
    owner            TEXT,
    context_id       TEXT NOT NULL,
    state            TEXT NOT NULL,
    status_time      TEXT NOT NULL,
    version          INTEGER NOT NULL,
    write_id         INTEGER NOT NULL,
    revision         INTEGER NOT NULL,
    created_at       INTEGER NOT NULL,
    updated_at       INTEGER NOT NULL,
    ended_at         INTEGER,
    size             INTEGER NOT NULL,
    status_size      INTEGER NOT NULL,
    message_count    INTEGER,
    artifact_count   INTEGER,
    folded_version   INTEGER NOT NULL,
    listed_version   INTEGER NOT NULL,
    pending_size     INTEGER NOT NULL,
    events_from      INTEGER,
    trim_version     INTEGER,
    trim_since       INTEGER,
    shard            INTEGER NOT NULL,
    lease_token      INTEGER,
    lease_expires_ms INTEGER
) WITHOUT ROWID;

-- `shard >= 0` always holds. Only queries meant for this index say it, so no other is given it.
CREATE INDEX IF NOT EXISTS a2a_tasks_by_state
    ON a2a_tasks (state, status_time, id) WHERE shard >= 0;
CREATE INDEX IF NOT EXISTS a2a_tasks_by_owner
    ON a2a_tasks (owner, state, status_time, id) WHERE owner IS NOT NULL;
CREATE INDEX IF NOT EXISTS a2a_tasks_by_context ON a2a_tasks (context_id, status_time, id);
CREATE INDEX IF NOT EXISTS a2a_tasks_ended ON a2a_tasks (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS a2a_tasks_leased ON a2a_tasks (lease_token) WHERE lease_token IS NOT NULL;
CREATE INDEX IF NOT EXISTS a2a_tasks_to_trim ON a2a_tasks (trim_since) WHERE trim_since IS NOT NULL;

-- Artifacts come last, so that a list never reads their pages.
CREATE TABLE IF NOT EXISTS a2a_task_bodies (
    task_id   TEXT NOT NULL PRIMARY KEY,
    status    TEXT NOT NULL,
    metadata  TEXT,
    history   TEXT,
    artifacts TEXT
);

CREATE TABLE IF NOT EXISTS a2a_task_changes (
    task_id        TEXT NOT NULL,
    version        INTEGER NOT NULL,
    write_id       INTEGER NOT NULL,
    status         TEXT,
    metadata       TEXT,
    history        TEXT,
    artifacts      TEXT,
    artifact_edits TEXT,
    event          TEXT,
    PRIMARY KEY (task_id, version)
);

CREATE TABLE IF NOT EXISTS a2a_task_labels (
    task_id TEXT NOT NULL,
    key     TEXT NOT NULL,
    value   TEXT NOT NULL,
    PRIMARY KEY (task_id, key)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS a2a_task_labels_by_value ON a2a_task_labels (key, value, task_id);

CREATE TABLE IF NOT EXISTS a2a_task_counts (
    owner TEXT NOT NULL,
    state TEXT NOT NULL,
    shard INTEGER NOT NULL,
    tasks INTEGER NOT NULL,
    PRIMARY KEY (owner, state, shard)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS a2a_push_configs (
    task_id   TEXT NOT NULL,
    position  INTEGER NOT NULL,
    config_id TEXT NOT NULL,
    key_id    TEXT,
    config    TEXT NOT NULL,
    PRIMARY KEY (task_id, position)
);

-- A task counts once under the owner '', which stands for all tasks, and once under its own.
CREATE TRIGGER IF NOT EXISTS a2a_task_created AFTER INSERT ON a2a_tasks
BEGIN
    INSERT INTO a2a_task_counts VALUES ('', NEW.state, NEW.shard, 1)
        ON CONFLICT DO UPDATE SET tasks = tasks + 1;
    INSERT INTO a2a_task_counts SELECT NEW.owner, NEW.state, NEW.shard, 1 WHERE NEW.owner IS NOT NULL
        ON CONFLICT DO UPDATE SET tasks = tasks + 1;
END;

CREATE TRIGGER IF NOT EXISTS a2a_task_moved AFTER UPDATE OF state, owner ON a2a_tasks
WHEN NEW.state <> OLD.state OR NEW.owner IS NOT OLD.owner
BEGIN
    UPDATE a2a_task_counts SET tasks = tasks - 1
        WHERE owner = '' AND state = OLD.state AND shard = OLD.shard;
    UPDATE a2a_task_counts SET tasks = tasks - 1
        WHERE owner = OLD.owner AND state = OLD.state AND shard = OLD.shard;
    INSERT INTO a2a_task_counts VALUES ('', NEW.state, NEW.shard, 1)
        ON CONFLICT DO UPDATE SET tasks = tasks + 1;
    INSERT INTO a2a_task_counts SELECT NEW.owner, NEW.state, NEW.shard, 1 WHERE NEW.owner IS NOT NULL
        ON CONFLICT DO UPDATE SET tasks = tasks + 1;
END;

CREATE TRIGGER IF NOT EXISTS a2a_task_deleted AFTER DELETE ON a2a_tasks
BEGIN
    DELETE FROM a2a_task_bodies WHERE task_id = OLD.id;
    DELETE FROM a2a_task_changes WHERE task_id = OLD.id;
    DELETE FROM a2a_task_labels WHERE task_id = OLD.id;
    DELETE FROM a2a_push_configs WHERE task_id = OLD.id;
    UPDATE a2a_task_counts SET tasks = tasks - 1
        WHERE owner IN ('', OLD.owner) AND state = OLD.state AND shard = OLD.shard;
    DELETE FROM a2a_task_counts WHERE owner IN ('', OLD.owner) AND tasks = 0;
END;

-- Finished tasks as A2A 1.0 JSON. The only changes that can be pending on one are a new status
-- and appended messages or artifacts, so joining text is enough.
CREATE VIEW IF NOT EXISTS a2a_finished_tasks AS
SELECT t.id, t.owner, t.context_id, t.state,
       datetime(t.created_at / 1000000000, 'unixepoch') AS created_at,
       datetime(t.ended_at / 1000000000, 'unixepoch') AS ended_at,
       '{"id":' || json_quote(t.id) || ',"contextId":' || json_quote(t.context_id)
       || ',"status":' || coalesce((
           SELECT c.status FROM a2a_task_changes c
           WHERE c.task_id = t.id AND c.version > t.folded_version AND c.status IS NOT NULL
           ORDER BY c.version DESC LIMIT 1), b.status)
       || CASE WHEN t.artifact_count IS NULL THEN '' ELSE ',"artifacts":[' || coalesce((
           SELECT group_concat(substr(list, 2, length(list) - 2), ',') FROM (
               SELECT 0 AS version, b.artifacts AS list
               UNION ALL
               SELECT c.version, c.artifacts FROM a2a_task_changes c
               WHERE c.task_id = t.id AND c.version > t.folded_version
               ORDER BY 1 LIMIT -1)
           WHERE list <> '[]'), '') || ']' END
       || CASE WHEN t.message_count IS NULL THEN '' ELSE ',"history":[' || coalesce((
           SELECT group_concat(substr(list, 2, length(list) - 2), ',') FROM (
               SELECT 0 AS version, b.history AS list
               UNION ALL
               SELECT c.version, c.history FROM a2a_task_changes c
               WHERE c.task_id = t.id AND c.version > t.folded_version
               ORDER BY 1 LIMIT -1)
           WHERE list <> '[]'), '') || ']' END
       || coalesce(',"metadata":' || b.metadata, '') || '}' AS task
FROM a2a_tasks t JOIN a2a_task_bodies b ON b.task_id = t.id
WHERE t.ended_at IS NOT NULL;

INSERT INTO a2a_format VALUES (1, 1) ON CONFLICT DO NOTHING;
