"""A SQLite trigger that stops `mlflow gc` in a copied store from deleting the original's files.

MLflow stores absolute artifact paths, and `gc` removes whatever a deleted run's path names. The
trigger fires inside MLflow's own deletion, and points the run at the `registry/` beside the
database file that is being written.
"""

TRIGGER_NAME = "mocat_relocate_deleted_run"
# rtrim removes the file name: every trailing character that is not a slash.
CREATE_TRIGGER_SQL = rf"""
    CREATE TRIGGER IF NOT EXISTS {TRIGGER_NAME}
    AFTER UPDATE OF lifecycle_stage ON runs
    WHEN new.lifecycle_stage = 'deleted' AND new.artifact_uri LIKE 'file:%/registry/runs/%'
    BEGIN
        UPDATE runs
        SET artifact_uri = 'file:///' || (
            SELECT replace(replace(replace(directory, '%', '%25'), '#', '%23'), '?', '%3F')
            FROM (
                SELECT ltrim(rtrim(path, replace(path, '/', '')), '/') AS directory
                FROM (
                    SELECT replace(file, '\', '/') AS path
                    FROM pragma_database_list WHERE name = 'main'
                )
            )
        ) || 'registry/runs/' || run_uuid || '/artifacts'
        WHERE run_uuid = new.run_uuid;
    END
"""
