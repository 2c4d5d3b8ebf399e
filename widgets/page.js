// The explorer as an offline page.

import { APPS } from "./apps.js";
import { answersOf } from "./backend.js";

const content = JSON.parse(document.getElementById("content").textContent);
const page = APPS[content.app]({ edit: null, report() {} });
const refuse = () => Promise.reject(new Error(content.lacking));
document.body.append(page.element);
page.open(answersOf(content.answers, refuse), content.selection, false);
