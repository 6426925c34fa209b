BEGIN TRANSACTION;
CREATE TABLE outputs (
    key BLOB PRIMARY KEY,  -- The stem, as a file system that ignores case sees it
    stem BLOB NOT NULL,    -- The files' path under the folder, less the extension
    origin TEXT UNIQUE,    -- Which input they are for
    source TEXT,           -- Which folder or manifest named them
    essence TEXT,          -- A digest of the request and its file's stamp
    job TEXT,              -- Written down before the job is sent
    written TEXT           -- JSON: by extension, a digest of what shaped the file, and its size
) WITHOUT ROWID;
INSERT INTO "outputs" VALUES(X'3030303032',X'3030303032','22844bec5904242dda7275dc4f1597ea 1','34406bce87818ac1c48f603b1066ccea','3e373d8c6ef1f91e0888dbb791104796','13498ddd-c620-4316-8982-380fdd3876ec','{".json":["74234e98afe7",55]}');
INSERT INTO "outputs" VALUES(X'61',X'61','3e5e79b3de27eac0f5b7ee1b0db80e44 1','34406bce87818ac1c48f603b1066ccea','e6d51195245bbefc1eebcedc8c11cced','3c720ad6-2b5c-4425-9eed-ded74ce4b32b','{".json":["d67bf1d0ce82",127]}');
COMMIT;
PRAGMA user_version = 1;
