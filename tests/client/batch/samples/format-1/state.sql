BEGIN TRANSACTION;
CREATE TABLE outputs (
    key BLOB PRIMARY KEY,  -- The stem, as a file system that ignores case sees it
    stem BLOB NOT NULL,    -- The files' path under the folder, less the extension
    origin TEXT UNIQUE,    -- Which input they are for
    source TEXT,           -- Which folder or manifest named them
    essence TEXT,          -- A digest of the request and its file's stamp
    job TEXT,              -- Written down before the job is sent
    written TEXT           -- JSON: by extension, a digest of what shaped the file or null, and its size
) WITHOUT ROWID;
INSERT INTO "outputs" VALUES(X'3030303032',X'3030303032','ccc553fed9e6f784750834f1462c837f 1','34406bce87818ac1c48f603b1066ccea','3e373d8c6ef1f91e0888dbb791104796','aa0b62e1-73ae-4317-a5a2-a87e06403f2b','{".json":["74234e98afe7",55]}');
INSERT INTO "outputs" VALUES(X'61',X'61','3e5e79b3de27eac0f5b7ee1b0db80e44 1','34406bce87818ac1c48f603b1066ccea','e6d51195245bbefc1eebcedc8c11cced','035caf85-6937-4a87-b878-1e46b6ba7a67','{".json":["d67bf1d0ce82",127]}');
CREATE TABLE reports (name TEXT PRIMARY KEY, source TEXT UNIQUE);
COMMIT;
PRAGMA user_version = 1;
