-- What a node has of GPUs, NVLinks and NICs, as JSON: now, and at its best. Both are empty until its
-- agent registers again.
alter table nodes
    add condition text not null default '',
    add best text not null default '',
    add condition_since timestamptz not null default now();
